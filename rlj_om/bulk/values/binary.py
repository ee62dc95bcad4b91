"""Reads and writes bytes as text. Any even run of hex digits is base64 too, so a file may not say which it holds."""

import base64
import re
from collections.abc import Callable

from rlj_om.bulk.values.conventions import Conventions

_HEX = re.compile(r"(?:0x|\\x)?((?:[0-9a-f]{2}[ :]?)*)", re.IGNORECASE)
_MARK = "base64:"


def marked(text: str) -> str:
    """Return base64 text, with a label in front if it could be taken for hex."""
    return _MARK + text if text and _HEX.fullmatch(text) else text


def _is_base64(text: str) -> bool:
    return not _HEX.fullmatch(text)


def parser(name: str, conventions: Conventions) -> Callable[[str], str]:
    """Return a function that turns a column's hex or base64 into base64, and refuses text that could be either."""
    given = conventions.options.bytes

    def parse(text: str) -> str:
        """Return a cell as base64, converting it if it is hex. Raise ValueError if it could be either."""
        digits = _HEX.fullmatch(text)
        if not text or text.startswith(_MARK):
            return text.removeprefix(_MARK)
        if digits and (given == "hex" or text.startswith("\\x")):  # the latter is PostgreSQL's
            return base64.b64encode(bytes.fromhex(digits[1].replace(":", ""))).decode()
        if given == "hex":
            raise ValueError("It is not hex, as --bytes has it.")
        if digits and not given and not conventions.most_values_pass(name, _is_base64):
            raise ValueError("It could be hex or base64. Give --bytes hex or --bytes base64.")
        return text

    return parse
