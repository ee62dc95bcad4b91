"""The commands and their options. Each imports what it needs, so that --help is quick."""

import gc
import shlex
import signal
import sys
from typing import Any, BinaryIO

import click

import rlj_om
from rlj_om.cli import upkeep
from rlj_om.cli.admin import admin
from rlj_om.cli.failures import Failure, errors_as_messages
from rlj_om.cli.progress import counted, progress
from rlj_om.cli.project import UserProject


class _Commands(click.Group):
    """The group of `rlj` commands, which shows users' errors as messages."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run as a program, with little garbage collection, since what is imported lives to the end."""
        gc.set_threshold(200_000)
        try:
            return super().__call__(*args, **kwargs)
        finally:
            gc.freeze()

    def invoke(self, ctx: click.Context) -> Any:
        with errors_as_messages():
            return super().invoke(ctx)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.option("--url", metavar="URL", help="The server.  [default: REDIS_OM_URL, or redis://localhost:6379]")
@click.option(
    "--models",
    "module",
    metavar="MODULE",
    default="models",
    envvar="RLJ_MODELS",
    help="The module with your models, in this folder or installed.  [default: RLJ_MODELS, or models]",
)
@click.option("--tenant", metavar="NAME", help="Work on this tenant's tables alone.  [default: upkeep covers all]")
@click.option("--without-tenants", is_flag=True, help="Keep upkeep to the tables that belong to no tenant.")
@click.version_option(package_name="rlj-om")
@click.pass_context
def rlj(context: click.Context, url: str | None, module: str, tenant: str | None, without_tenants: bool) -> None:
    """SQL, files and upkeep for rlj-om's tables in Redis.

    \b
    Examples:
      rlj serve data --port 6379
      rlj load client clients.csv
      rlj --models shop.models sql "select * from client"
      rlj --tenant acme dump acme.rlj

    Exit codes: 0 done; 1 refused, or problems found; 2 wrong usage; 3 no answer from the server.
    """
    if tenant is not None and without_tenants:
        raise click.UsageError("Give --tenant or --without-tenants, not both.")
    context.obj = UserProject(module, url, tenant, without_tenants)


@rlj.command()
@click.argument("statement", required=False)
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "csv", "jsonl"]),
    help="[default: table on a terminal, else csv]",
)
@click.option("--timeout", type=float, metavar="SECONDS", help="Stop a statement after this long.  [default: never]")
@click.option("--max-temp-bytes", type=int, metavar="BYTES", help="Limit its temporary files.  [default: 4 GB]")
@click.pass_obj
def sql(project: UserProject, /, statement: str | None, output_format: str | None, **limits: Any) -> None:
    """Run a SELECT, in SQLite's dialect. With none, prompt for statements, or read one from standard input.

    \b
    Examples:
      rlj sql "select client.*, [order].* from client left join [order] on client.id = [order].clientid"
      rlj sql "select clientid, sum(total) from [order] group by clientid" --format jsonl
      rlj sql "explain select * from [order] where total > 20"
    """
    from rlj_om.cli import results

    given_limits = {name: value for name, value in limits.items() if value is not None}

    def answer(text: str) -> None:
        """Run one statement, and print its results or its plan."""
        prepared = rlj_om.Statement(text, models=project.classes, **given_limits)
        if prepared.explains:
            click.echo("\n".join(map(results.terminal_text, prepared.explain().splitlines())))
        else:
            results.show(
                prepared.columns, prepared.stream(), output_format or ("table" if sys.stdout.isatty() else "csv")
            )

    if statement is None and sys.stdin.isatty():
        from rlj_om.cli.prompt import prompt

        prompt(project.models, answer)
    else:
        answer(sys.stdin.read() if statement in (None, "-") else statement)


@rlj.command()
@click.argument("model")
@click.argument("file", type=click.File("rb"))
@click.option("--format", type=click.Choice(["csv", "jsonl", "parquet"]), help="[default: from the content]")
@click.option("--encoding", metavar="NAME", help="Such as cp1252.  [default: UTF-8, or as a byte-order mark says]")
@click.option("--decimal", type=click.Choice(["point", "comma"]), help="The decimal mark, which settles 1,234.")
@click.option("--date-format", metavar="FORMAT", help="Such as %d/%m/%Y, which settles 03/04/2026.")
@click.option("--time-unit", type=click.Choice(["s", "ms", "us", "ns"]), help="Of numbers given for times.")
@click.option("--bytes", type=click.Choice(["hex", "base64"]), help="How bytes are written, which settles c0ffee.")
@click.option("--null", "nulls", metavar="TEXT", multiple=True, help="A cell that counts as empty. May be repeated.")
@click.option("--zero", "zeros", metavar="TEXT", multiple=True, help="A cell that is 0 for a number. May be repeated.")
@click.option("--columns", metavar="A,B,...", help="The columns of a CSV file that has no header.")
@click.option("--skip-unknown", is_flag=True, help="Leave out columns that the model lacks.")
@click.pass_obj
def load(project: UserProject, /, model: str, file: BinaryIO, **options: Any) -> None:
    """Load a CSV, JSON Lines or Parquet file, or - for standard input.

    The whole file is checked first, and a bad one writes nothing. A row replaces any stored row with its
    primary key. Load parents before their children.

    \b
    Examples:
      rlj load client clients.csv
      rlj load order orders.csv --encoding cp1252 --decimal comma --date-format %d/%m/%Y
      gunzip -c ranges.csv.gz | rlj load block - --columns start,end,country
    """
    from rlj_om import bulk

    try:
        given = bulk.LoadOptions(**options)
    except rlj_om.QueryError as error:
        raise click.UsageError(str(error)) from None
    chosen = project.model(model)
    with progress() as report:
        count = bulk.load(chosen, file, given, progress=report)
    click.echo(f"Loaded {counted(count, 'row')} into {chosen.__name__}.")


@rlj.command()
@click.argument("model")
@click.argument("file", default="-", type=click.Path(dir_okay=False, writable=True, allow_dash=True))
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["csv", "jsonl", "parquet"]),
    help="[default: from FILE's name, else csv]",
)
@click.option("--bom", is_flag=True, help="Start CSV with the byte-order mark by which Excel knows UTF-8.")
@click.pass_obj
def export(project: UserProject, model: str, file: str, output_format: Any, bom: bool) -> None:
    """Write a table's rows, from one instant, as `load` reads them. Secrets are in the clear.

    \b
    Examples:
      rlj export client clients.csv
      rlj export order orders.parquet
      rlj export order --format jsonl | gzip > orders.jsonl.gz
    """
    from rlj_om import bulk

    chosen = project.model(model)
    with progress(file != "-" or not sys.stdout.isatty()) as report:
        count = bulk.export(
            chosen, sys.stdout.buffer if file == "-" else file, format=output_format, bom=bom, progress=report
        )
    if file != "-":
        click.echo(f"Exported {counted(count, 'row')} to {file}.", err=True)


@rlj.command("import")
@click.argument("source")
@click.option("--write-models", "file", required=True, type=click.Path(dir_okay=False), help="A new Python file.")
@click.option("--prefix", metavar="TEXT", help="How the tables' keys start.  [default: the database's name]")
@click.pass_obj
def import_(project: UserProject, source: str, file: str, prefix: str | None) -> None:
    """Bring over a SQL database: write models for its tables, and copy its rows.

    SOURCE is a SQLite file or a SQLAlchemy URL. No file or table is overwritten.

    \b
    Examples:
      rlj import shop.sqlite --write-models models.py
      rlj import postgresql+psycopg://user@localhost/shop --write-models shop/models.py
    """
    from rlj_om.cli.results import terminal_text
    from rlj_om.importer import import_database

    project.connect()
    with progress() as report:
        done = import_database(source, file, prefix=prefix, progress=report)
    rows, tables = counted(sum(done.rows.values()), "row"), counted(len(done.rows), "table")
    click.echo(f"Imported {rows} into {tables}. The models are in {file}.")
    if done.left_out:
        click.echo("\n  ".join(["Not carried over:", *map(terminal_text, done.left_out)]))


for command in upkeep.COMMANDS:
    rlj.add_command(command)
rlj.add_command(admin)


@rlj.command()
@click.argument("path", required=False, type=click.Path(file_okay=False))
@click.option(
    "--port", type=click.IntRange(1, 65535), help="Listen on 127.0.0.1 too, where any local user can connect."
)
@click.option(
    "--module",
    "modules",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    help="A server module to load, such as rejson.so. May be repeated.",
)
def serve(path: str | None, port: int | None, modules: tuple[str, ...]) -> None:
    """Run a private server until Ctrl-C. With PATH, a folder, the data stays there.

    It listens on a socket that only you can reach, and prints the line that points other commands at it.

    \b
    Examples:
      rlj serve
      rlj serve data --port 6379
    """
    from rlj_om.private_server import private_server

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with private_server(path, modules, port) as server:
        try:
            click.echo(f"export REDIS_OM_URL={shlex.quote(server.url)}")
            click.echo(f"Serving{f' {path}' if path else ', and keeping nothing'}. Ctrl-C stops.", err=True)
            server.wait()
        except KeyboardInterrupt:
            return
    raise Failure("The server has stopped.")
