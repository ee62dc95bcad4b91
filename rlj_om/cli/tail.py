"""The command that prints a table's feed."""

import json
from typing import Any

import click

import rlj_om
from rlj_om.cli.project import UserProject


def _as_json(change: Any) -> str:
    """Return a change as one line of JSON, with its rows as their model dumps them, which masks secrets."""
    from pydantic_core import to_jsonable_python

    old, new = (None if row is None else json.loads(row.model_dump_json()) for row in (change.old, change.new))
    key = to_jsonable_python(change.key, bytes_mode="base64")
    about = {"kind": change.kind, "key": key, "fields": change.fields, "at": change.at.isoformat()}
    return json.dumps({**about, "cursor": change.cursor, "old": old, "new": new})


@click.command()
@click.argument("model")
@click.option("--since", metavar="CURSOR", help="Start after this change.  [default: the oldest]")
@click.option("--follow", "-f", is_flag=True, help="Wait for more changes, until Ctrl-C.")
@click.pass_obj
def tail(project: UserProject, model: str, since: str | None, follow: bool) -> None:
    """Print the changes that a model's Meta.feed has kept, as JSON Lines. Secrets are masked.

    \b
    Examples:
      rlj tail order
      rlj tail order --since 1767225600000-0 --follow
    """
    for change in rlj_om.feed(project.model(model), since, follow):
        click.echo(_as_json(change))
