"""Splits a statement into tokens, as SQLite does."""

import re
from typing import NamedTuple, NoReturn

from rlj_om.errors import QueryError

# Anything beyond ASCII is a letter. Listing what is left out compiles ten times faster than listing that range.
_LETTER = r"[^\x00-@\[-^`{-\x7f]"
_IN_A_WORD = r"[^\x00-#%-/:-@\[-^`{-\x7f]"
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_HEX_DIGITS = r"[0-9a-fA-F]+(?:_[0-9a-fA-F]+)*"
_TOKEN = re.compile(
    rf"""(?>[ \t\n\f\r\ufeff]+|--[^\n]*|/\*.*?(?:\*/|\Z))*(?:
      (?P<literal>[xX]'(?:[0-9a-fA-F]{{2}})*'
        |(?>0[xX]{_HEX_DIGITS}|(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][+-]?{_DIGITS})?)(?!{_IN_A_WORD}))
    | (?P<text>'(?:[^']+|'')*+')
    | (?P<quoted>"(?:[^"]+|"")*+"|`(?:[^`]+|``)*+`|\[[^]]*])
    | (?P<word>(?![xX]'){_LETTER}{_IN_A_WORD}*)
    | (?P<parameter>\?[0-9]{{0,6}}|[:@$]{_IN_A_WORD}+)
    | (?P<sign>->>|->|\|\||<<|>>|<=|>=|<>|==|!=|[-+*/%&|~<>=(),.;])
    | (?P<end>\Z)
    | (?P<unknown>.))""",
    re.VERBOSE | re.DOTALL,
)
# SQLite's other keywords can also be names.
_RESERVED = frozenset(
    """ADD ALL ALTER AND AS AUTOINCREMENT BETWEEN CASE CHECK COLLATE COMMIT CONSTRAINT CREATE DEFAULT DEFERRABLE DELETE
    DISTINCT DROP ELSE ESCAPE EXCEPT EXISTS FOREIGN FROM GROUP HAVING IN INDEX INSERT INTERSECT INTO IS ISNULL JOIN
    LIMIT NOT NOTHING NOTNULL NULL ON OR ORDER PRIMARY REFERENCES RETURNING SELECT SET TABLE THEN TO TRANSACTION
    UNION UNIQUE UPDATE USING VALUES WHEN WHERE""".split()  # noqa: SIM905
)


class StatementRefused(QueryError):
    """The statement is not one SELECT, or lacks its parameters. SQLite need not be asked."""


class Token(NamedTuple):
    """A word, literal, parameter or sign, with its place in the text. `kind` is the name of a group in `_TOKEN`."""

    kind: str
    text: str
    key: str  # a word in capitals, or a sign
    start: int
    end: int

    @property
    def is_name(self) -> bool:
        """Whether the token can name a table or a column. SQLite allows even a string to."""
        return self.kind in ("quoted", "text") or (self.kind == "word" and self.key not in _RESERVED)

    @property
    def is_plain_literal(self) -> bool:
        """Whether the token is a string, or an integer in decimal digits that is sure to fit in 64 bits."""
        return self.kind == "text" or (self.kind == "literal" and self.text.isdigit() and len(self.text) <= 18)


def unquoted(text: str) -> str:
    """Return a name or a string without its quotes or square brackets."""
    if text[0] == "[":
        return text[1:-1]
    return text[1:-1].replace(text[0] * 2, text[0]) if text[0] in "'\"`" else text


def tokenize(text: str) -> list[Token]:
    """Return a text's tokens, without spaces and comments. The last is of kind `end`."""
    tokens = []
    for found in _TOKEN.finditer(text):
        kind = str(found.lastgroup)
        word = found[kind]
        key = word.upper() if kind in ("word", "sign") and word.isascii() else ""
        tokens.append(Token(kind, word, key, *found.span(kind)))
        if kind == "end":
            break
    return tokens


class TokenStream:
    """A statement's tokens, and the parser's position among them."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = tokenize(text)
        self.position = 0

    def peek(self, ahead: int = 0) -> Token:
        """Return the next token, or one further ahead, without moving."""
        return self.tokens[min(self.position + ahead, len(self.tokens) - 1)]

    def next(self) -> Token:
        """Return the next token, and move past it."""
        token = self.peek()
        self.position += 1
        return token

    def take(self, *keys: str) -> bool:
        """Move past these words or signs if they all come next, and say whether they did."""
        for ahead, key in enumerate(keys):
            if self.peek(ahead).key != key:
                return False
        self.position += len(keys)
        return True

    def one_of(self, *keys: str) -> str:
        """Move past the next token and return its key, if that is one of these. Otherwise return ""."""
        return self.next().key if self.peek().key in keys else ""

    def expect(self, *keys: str) -> None:
        """Move past these words or signs, or raise a syntax error."""
        if not self.take(*keys):
            self.fail()

    def name(self) -> str:
        """Move past a name and return it unquoted, or raise a syntax error."""
        if not self.peek().is_name:
            self.fail()
        return unquoted(self.next().text)

    def text_since(self, start: int) -> str:
        """Return the text from the token at `start` to the last one taken."""
        return self.text[self.tokens[start].start : self.tokens[self.position - 1].end]

    def fail(self) -> NoReturn:
        """Raise a syntax error that points at the next token."""
        token = self.peek()
        if token.kind == "unknown" and token.text in "'\"`[":
            raise QueryError("Syntax error: a quote or a square bracket is not closed.")
        token = self.tokens[max(len(self.tokens) - 2, 0)] if token.kind == "end" else token
        line, column = self.text.count("\n", 0, token.start) + 1, token.start - self.text.rfind("\n", 0, token.start)
        hint = f" A name that is a keyword needs brackets, as in [{token.text}]." if token.key in _RESERVED else ""
        raise QueryError(f"Syntax error near {token.text!r}, at line {line}, column {column}.{hint}")
