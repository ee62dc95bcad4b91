"""Reads what people type in a search box. Any text has a meaning, and none is ever passed on as syntax."""

import re
from typing import NamedTuple

from rlj_om.errors import QueryError
from rlj_om.schema.text.analyser import normalized, runs
from rlj_om.schema.text.phrases import Phrase

MAX_SEARCH_LENGTH = 2000  # characters

_MAX_FUZZY_WORDS = 50  # each stands for hundreds of others
_SHORTEST_WITH_TYPO = 5  # letters in a word
_QUOTES = '"“”„«»「」'
_MINUS = r"(?<!\S)-(?![->])"  # `--verbose` and `->next` leave nothing out
_PIECE = re.compile(rf"({_MINUS})?(?:[{_QUOTES}]([^{_QUOTES}]*)([{_QUOTES}])?|([^\s{_QUOTES}]+))")
_NEAR_MATCH = re.compile(r"(?<![\w%])(%+)([^\W_]+)\1(?![\w%])")  # RediSearch's %word%


class Alternative(NamedTuple):
    """One side of an `or`. A row matches it if it has every wanted phrase, and no unwanted one."""

    wanted: tuple[Phrase, ...]
    unwanted: tuple[Phrase, ...] = ()


def _normalized(text: str) -> str:
    """Return the text in Unicode's compatibility form. Raise QueryError if it is too long to search for."""
    if len(text) <= MAX_SEARCH_LENGTH:
        text = normalized(text)  # which can make it longer
    if len(text) > MAX_SEARCH_LENGTH:
        raise QueryError(f"A search may have at most {MAX_SEARCH_LENGTH:,} characters, and this one has {len(text):,}.")
    return text


def _refuse_many_fuzzy_words(count: int) -> None:
    """Raise QueryError if typos are to be allowed in too many words."""
    if count > _MAX_FUZZY_WORDS:
        raise QueryError(f"A search that allows typos may have at most {_MAX_FUZZY_WORDS} words, not {count:,}.")


def parse_search(text: str, prefix: bool, fuzzy: bool) -> tuple[Alternative, ...]:
    """Return the alternatives in a text of words, "phrases", -unwanted ones and `or`. With no words, there are none."""
    pieces = [match.groups() for match in _PIECE.finditer(_normalized(text)) if runs(match[0])]
    shortest_with_typo = _SHORTEST_WITH_TYPO if fuzzy else None
    sides: list[tuple[list[Phrase], list[Phrase]]] = [([], [])]
    for number, (minus, quoted, closing_quote, bare) in enumerate(pieces, 1):
        wanted, unwanted = sides[-1]
        is_last = number == len(pieces)
        is_unfinished = prefix and is_last and not closing_quote
        if minus:
            unwanted.append(Phrase(quoted or bare))
        elif quoted:
            wanted.append(Phrase(quoted, is_unfinished))
        elif bare.lower() != "or":
            *words, last_word = runs(bare)
            wanted += [Phrase(word, shortest_with_typo=shortest_with_typo) for word in words]
            wanted.append(Phrase(last_word, is_unfinished, shortest_with_typo))
        elif len(pieces) == 1 or is_unfinished:  # it has nothing to join, or is the start of a word such as `order`
            wanted.append(Phrase(bare, is_unfinished))
        else:
            sides.append(([], []))
    fuzzy_words = [phrase for wanted, _ in sides for phrase in wanted if phrase.shortest_with_typo]
    _refuse_many_fuzzy_words(len(fuzzy_words))
    alternatives = [Alternative(*(tuple(dict.fromkeys(phrases)) for phrases in side)) for side in sides if any(side)]
    return tuple(dict.fromkeys(alternatives))


def parse_words(text: str) -> list[Phrase]:
    """Return the words that `%` looks for. As in redis-om, `%word%` allows one typo."""
    text = _normalized(text)
    near_matches = _NEAR_MATCH.findall(text)
    _refuse_many_fuzzy_words(len(near_matches))
    for signs, word in near_matches:
        if len(signs) > 1:
            raise QueryError(f"A search allows one typo in a word, and no more. Write %{word}% for that.")
    exact = [Phrase(word) for word in runs(_NEAR_MATCH.sub(" ", text))]
    return list(dict.fromkeys([*exact, *(Phrase(word, shortest_with_typo=1) for _, word in near_matches)]))
