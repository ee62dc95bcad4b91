"""The commands that write a dump and restore one."""

import logging
import sys
from typing import TYPE_CHECKING, BinaryIO

import click

from rlj_om.cli.progress import counted, progress
from rlj_om.cli.project import UserProject

if TYPE_CHECKING:
    from rlj_om.bulk import RowCounts


def _summary(counts: "RowCounts") -> str:
    """Describe how many rows and tables a dump has, and of which tenants."""
    text = f"{counted(sum(counts.values()), 'row')} of {counted(len(counts), 'table')}"
    tenants = [name for name in counts.by_tenant if name]
    if len(counts.by_tenant) > 1:
        return f"{text} (with {counted(len(tenants), 'tenant')})"
    return f"{text} of the tenant {tenants[0]}" if tenants else text


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, writable=True, allow_dash=True))
@click.argument("models", nargs=-1)
@click.pass_obj
def dump(project: UserProject, file: str, models: tuple[str, ...]) -> None:
    """Back up tables to a compressed file, or - for standard output. Secrets are in the clear.

    It covers every tenant, each from one instant, and names the server's tables that it leaves out.

    \b
    Examples:
      rlj dump shop.rlj
      rlj dump orders.rlj client order
      rlj --tenant acme dump acme.rlj
    """
    from rlj_om import bulk
    from rlj_om.cli.results import terminal_text

    logging.getLogger("rlj_om.backups").addHandler(logging.NullHandler())  # its warnings are printed in full below
    if file == "-" and sys.stdout.isatty():
        raise click.UsageError("A dump is not text. Name a file, or pipe it to another program.")
    with progress() as report:
        counts = bulk.dump(
            sys.stdout.buffer if file == "-" else file, *project.models_named_or_all(models), progress=report
        )
    click.echo(f"Dumped {_summary(counts)}{'' if file == '-' else f' to {file}'}.", err=True)
    if counts.left_out is None:
        click.echo("The server would not list its tables, so it may have some that the dump lacks.", err=True)
    elif counts.left_out:
        names = [f"{terminal_text(prefix)}*" for prefix in counts.left_out]
        click.echo("\n  ".join(["The server has other tables, which are not in the dump:", *names]), err=True)


@click.command()
@click.argument("file", type=click.File("rb"))
@click.argument("models", nargs=-1)
@click.option(
    "--removed", multiple=True, metavar="MODEL.FIELD", help="A field of the dump that was removed, not renamed."
)
@click.pass_obj
def restore(project: UserProject, file: BinaryIO, models: tuple[str, ...], removed: tuple[str, ...]) -> None:
    """Fill empty tables from a dump, or - for standard input. The whole file is checked first.

    Each tenant goes back to its own place. If it is stopped, run it again.

    \b
    Examples:
      rlj restore shop.rlj
      rlj --url redis://other:6379 restore shop.rlj client order
      rlj --tenant acme restore shop.rlj
    """
    from rlj_om import bulk
    from rlj_om.cli.results import terminal_text

    # A base class may have a table in the dump, though it has none on this server yet.
    chosen = [project.model(name, any_base=True) for name in models] or project.classes
    with progress() as report:
        counts = bulk.restore(file, *chosen, partial=bool(models), removed=removed, progress=report)
    click.echo(f"Restored {_summary(counts)}.")
    if counts.missed_rewrites:
        click.echo("These tables cannot be used until they get the rewrites that the others have had since the dump:")
        for prefix, names in counts.missed_rewrites.items():
            click.echo(terminal_text(f"  {prefix}* needs {', '.join(map(repr, names))}"))
        click.echo("Run your script of rewrites, and then `rlj migrate`.")
    elif counts.needs_migration:
        click.echo("The models differ from the dump's. Run `rlj migrate`.")
