"""The `rlj admin` command."""

from contextlib import suppress

import click

from rlj_om.cli.failures import Failure
from rlj_om.cli.project import UserProject


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The port on 127.0.0.1.  [default: a free one]")
@click.pass_obj
def admin(project: UserProject, port: int) -> None:
    """Browse and edit the rows in a web page, until Ctrl-C.

    It listens on 127.0.0.1, and admits only those who open the link that it prints.

    \b
    Examples:
      rlj admin
      rlj --tenant acme admin --port 8001
    """
    try:
        from rlj_om.admin.standalone import serve
    except ModuleNotFoundError:
        raise Failure('The admin is an extra: pip install "rlj-om[admin]"') from None

    def announce(link: str) -> None:
        click.echo(link)
        click.echo("Open that link. Whoever has it can change any row. Ctrl-C stops.", err=True)

    has_chosen = project.tenant is not None or project.without_tenants
    with suppress(KeyboardInterrupt):
        serve(project.models, [project.tenant or ""] if has_chosen else None, port, announce)
