"""`rlj sql` on a terminal: statements one after another, with line editing and a history."""

import os
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

import rlj_om
from rlj_om.cli import results
from rlj_om.cli.failures import errors_as_messages

_HELP = """A statement ends with a semicolon. Tab completes a name, and Ctrl-C stops a statement.
.tables          the tables
.schema [TABLE]  their columns
.quit            or Ctrl-D"""
_HISTORY_LENGTH = 1000  # statements


def prompt(models: list[Any], answer: Callable[[str], None]) -> None:
    """Read statements and dot commands until the user quits. `answer` runs a statement and prints its results."""
    tables = rlj_om.sql_tables(models)
    click.echo(
        f"Tables: {results.terminal_text(', '.join(tables))}\nA statement ends with a semicolon. Type .help for more."
    )
    with _line_editing({*tables, *(name for columns in tables.values() for name in columns)}):
        while True:
            try:
                text = _read_statement()
            except KeyboardInterrupt:
                click.echo()
                continue
            except EOFError:
                click.echo()
                return
            word, _, rest = text.rstrip("; ").partition(" ")
            if word in (".quit", ".exit"):
                return
            try:
                with errors_as_messages():
                    if word.startswith("."):
                        _run_dot_command(word, rest.strip(), tables)
                    else:
                        answer(text)
            except click.ClickException as failure:
                failure.show()


def _read_statement() -> str:
    """Read a whole statement, over as many lines as it takes, or one line that starts with a dot."""
    text = ""
    while not (text.startswith(".") or sqlite3.complete_statement(text)):
        text = f"{text}\n{input('...> ' if text else 'rlj> ')}".lstrip()
    return text


def _run_dot_command(word: str, name: str, tables: dict[str, dict[str, str]]) -> None:
    """Run .tables or .schema. Any other dot command prints the help."""
    if word == ".tables":
        click.echo("\n".join(map(results.terminal_text, tables)))
    elif word == ".schema":
        chosen = [table for table in tables if name.strip('[]"`').casefold() in ("", table.casefold())]
        if not chosen:
            raise click.ClickException(f"There is no table {name}. Type .tables to list them.")
        rows = ((table, *column) for table in chosen for column in tables[table].items())
        results.show(["table", "column", "type"], rows, "table")
    else:
        click.echo(_HELP)


@contextmanager
def _line_editing(names: set[str]) -> Iterator[None]:
    """Turn on line editing, completion of these names, and a history that is saved when the block ends."""
    if sys.platform == "win32":  # its console edits lines itself
        yield
        return
    import readline

    def complete(start: str, number: int) -> str | None:
        found = sorted(name for name in names if name.casefold().startswith(start.casefold()))
        return found[number] if number < len(found) else None

    readline.set_completer(complete)
    readline.set_completer_delims(' \t\n.,()[]"=<>+-*/|;')
    readline.parse_and_bind("bind ^I rl_complete" if "libedit" in (readline.__doc__ or "") else "tab: complete")
    readline.set_history_length(_HISTORY_LENGTH)
    history = Path(os.environ.get("RLJ_HISTORY") or Path.home() / ".rlj_history")
    with suppress(OSError):  # the prompt works without a history
        history.touch(0o600)  # statements hold data
        readline.read_history_file(history)
    try:
        yield
    finally:
        with suppress(OSError):
            readline.write_history_file(history)
