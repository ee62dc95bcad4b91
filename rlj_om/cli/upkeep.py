"""The commands that work on whole tables. The library loads only when one is run, so that --help is quick."""

import sys
from typing import Any

import click

import rlj_om
from rlj_om.cli.backups import dump, restore
from rlj_om.cli.failures import REFUSED, Failure
from rlj_om.cli.progress import counted, progress
from rlj_om.cli.project import UserProject
from rlj_om.cli.tail import tail


@click.command()
@click.argument("models", nargs=-1)
@click.option("--drop", is_flag=True, help="Also make the changes that need older programs to have stopped.")
@click.option("--dry-run", is_flag=True, help="List the steps, and say which would break running programs.")
@click.pass_obj
def migrate(project: UserProject, models: tuple[str, ...], drop: bool, dry_run: bool) -> None:
    """Bring rows, indexes and constraints up to date with the models, on live tables.

    \b
    Examples:
      rlj migrate --dry-run
      rlj migrate order --drop
    """
    steps, refusals = 0, []
    for model in project.models_named_or_all(models):
        try:
            with progress() as report:
                done = rlj_om.migrate(model, drop=drop, dry_run=dry_run, progress=report)
        except (rlj_om.SchemaError, rlj_om.IntegrityError) as refusal:
            refusals.append(str(refusal))  # one tenant's rows must not keep the later tables from all the others
            continue
        steps += sum("running programs: " not in step for step in done)  # the other lines are warnings
        for step in done:
            click.echo(step)
    if refusals:
        raise Failure("\n".join(refusals))
    click.echo(f"{counted(steps, 'step')} {'to do' if dry_run else 'done'}." if steps else "Up to date.")


@click.command()
@click.argument("models", nargs=-1)
@click.option("--repair", is_flag=True, help="Mend the indexes. No row is deleted.")
@click.pass_context
def check(context: click.Context, models: tuple[str, ...], repair: bool) -> None:
    """Compare rows, indexes and constraints. Exits with 1 if a problem is left.

    \b
    Examples:
      rlj check
      rlj check order --repair
    """
    with progress() as report:
        problems = rlj_om.check(*context.obj.models_named_or_all(models), repair=repair, progress=report)
    for problem in problems:
        click.echo(problem)
    repaired = sum(problem.repaired for problem in problems)
    click.echo(f"{counted(len(problems), 'problem')}, {repaired:,} repaired." if problems else "No problems.")
    context.exit(REFUSED if repaired < len(problems) else 0)


@click.command()
@click.argument("backend", type=click.Choice(["search", "buckets"]))
@click.argument("models", nargs=-1)
@click.pass_obj
def convert(project: UserProject, backend: Any, models: tuple[str, ...]) -> None:
    """Move tables to the other backend. Meanwhile a table can be read, but not written.

    \b
    Examples:
      rlj convert buckets
      rlj convert search client order
    """
    with progress() as report:
        count = rlj_om.convert(backend, *project.models_named_or_all(models), progress=report)
    click.echo(f"Moved {counted(count, 'row')} to {backend}.")


def _size(count: float) -> str:
    """Return a number of bytes in the unit that suits it, such as "1.5 MB"."""
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} GB"


@click.command()
@click.argument("models", nargs=-1)
@click.pass_obj
def status(project: UserProject, models: tuple[str, ...]) -> None:
    """Show each table's backend, rows, memory and indexes, and what migrate would do.

    \b
    Examples:
      rlj status
      rlj status order
    """
    for table in rlj_om.status(*project.models_named_or_all(models)):
        facts = ["rows from redis-om" if table.exists else "no table"]
        if table.backend:
            facts = [table.backend, counted(table.rows, "row")]
            if table.partitions > 1:
                facts.append(counted(table.partitions, "partition"))
            if table.feed is not None:
                facts.append(f"{counted(table.feed, 'write')} in its feed")
            if table.memory is not None:
                facts.append(f"about {_size(table.memory)}")
        owner = f"Tenant {table.tenant}: " if table.tenant else ""
        click.echo(f"{owner}{table.model} ({table.prefix}*): {', '.join(facts)}")
        for line in (*table.indexes, *table.constraints, *(f"to do: {step}" for step in table.steps)):
            click.echo(f"  {line}")
        for name, lag in table.consumers.items():
            click.echo(f"  consumer {name}: {f'{lag:,.1f} s behind' if lag else 'up to date'}")
        if table.problem:
            click.echo(f"  problem: {table.problem}")


@click.command()
@click.argument("models", nargs=-1, required=True)
@click.option("--yes", is_flag=True, help="Do not ask first. It asks only on a terminal.")
@click.pass_obj
def drop(project: UserProject, models: tuple[str, ...], yes: bool) -> None:
    """Remove tables, with their rows and all their keys.

    \b
    Examples:
      rlj drop order
      rlj drop client order --yes
    """
    chosen = project.models_named_or_all(models)
    names = ", ".join(model.__name__ for model in chosen)
    if project.tenant:
        names += f" of the tenant {project.tenant}"
    if sys.stdin.isatty() and not yes and not click.confirm(f"Remove {names} with every row?", err=True):
        raise click.exceptions.Exit(REFUSED)
    with progress() as report:
        rlj_om.drop(*chosen, progress=report)
    click.echo(f"Dropped {names}.")


@click.command()
@click.argument("models", nargs=-1)
@click.pass_obj
def sweep(project: UserProject, models: tuple[str, ...]) -> None:
    """Free the memory of expired rows, in tables that no program is using.

    \b
    Examples:
      rlj sweep
      rlj sweep session
    """
    click.echo(f"Cleared away {counted(rlj_om.sweep(*project.models_named_or_all(models)), 'expired row')}.")


COMMANDS = (migrate, check, convert, status, drop, sweep, dump, restore, tail)
