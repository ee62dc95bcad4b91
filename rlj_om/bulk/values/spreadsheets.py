"""The cells of a CSV file, written so that a spreadsheet runs none of them and `load` gets back what they were.

An apostrophe, which marks text in a spreadsheet too, goes before what could start a formula, and before
text that is empty or blank, which would be taken for no value.
"""

import re
from collections.abc import Sequence

_RISKY = re.compile(r"'*(?:[\t\r]|\s*(?:[-+=@]|\Z))")
_QUOTED = re.compile(r'[",;\t\r\n]|^ ')


def guarded(text: str) -> str:
    """Return the text, after an apostrophe if a spreadsheet could take it for a formula or for no value."""
    return "'" + text if _RISKY.match(text) else text


def unguarded(cell: str) -> str:
    """Return a non-empty cell without the apostrophe that `guarded` put before it."""
    return cell[1:] if cell[0] == "'" and _RISKY.match(cell) else cell


def line(cells: Sequence[str]) -> str:
    """Return cells as a line of CSV, with quotes around those that need them."""
    joined = "\0".join(cells)  # one search is quicker than one for each cell
    may_need_quotes = not joined or _QUOTED.search(joined) or "\0 " in joined
    if not may_need_quotes:
        return ",".join(cells) + "\n"
    quoted = ['"' + cell.replace('"', '""') + '"' if _QUOTED.search(cell) else cell for cell in cells]
    return (",".join(quoted) or '""') + "\n"
