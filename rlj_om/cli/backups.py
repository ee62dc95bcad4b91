"""The commands that write a dump and restore one."""

import sys
from typing import BinaryIO

import click

import rlj_om
from rlj_om.cli.progress import counted, progress
from rlj_om.cli.project import Project


def _summary(counts: dict[str, int]) -> str:
    return f"{counted(sum(counts.values()), 'row')} of {counted(len(counts), 'table')}"


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, writable=True, allow_dash=True))
@click.argument("models", nargs=-1)
@click.pass_obj
def dump(project: Project, file: str, models: tuple[str, ...]) -> None:
    """Back up tables, from one instant, to a compressed file or - for standard output. Secrets are in the clear.

    \b
    Examples:
      rlj dump shop.rlj
      rlj dump orders.rlj client order
    """
    from rlj_om import bulk

    if file == "-" and sys.stdout.isatty():
        raise click.UsageError("A dump is not text. Name a file, or pipe it to another program.")
    with progress() as report:
        counts = bulk.dump(sys.stdout.buffer if file == "-" else file, *project.chosen(models), progress=report)
    click.echo(f"Dumped {_summary(counts)}{'' if file == '-' else f' to {file}'}.", err=True)


@click.command()
@click.argument("file", type=click.File("rb"))
@click.argument("models", nargs=-1)
@click.pass_obj
def restore(project: Project, file: BinaryIO, models: tuple[str, ...]) -> None:
    """Fill empty tables from a dump, or - for standard input. The whole file is checked first.

    \b
    Examples:
      rlj restore shop.rlj
      rlj --url redis://other:6379 restore shop.rlj client order
    """
    from rlj_om import bulk

    chosen = project.chosen(models)
    with progress() as report:
        counts = bulk.restore(file, *chosen, partial=bool(models), progress=report)
    click.echo(f"Restored {_summary(counts)}.")
    if any(table.steps for table in rlj_om.status(*(model for model in chosen if model.__name__ in counts))):
        click.echo("The models differ from the dump's. Run `rlj migrate`.")
