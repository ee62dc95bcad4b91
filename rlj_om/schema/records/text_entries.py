"""Computes what a row puts into a full-text index. lua/text/postings.lua makes the postings from that."""

import re
from collections import Counter
from collections.abc import Callable

from rlj_om.schema.records.record import Data, Index, Path, read_or_none, value_reader
from rlj_om.schema.text.analyser import WordCache, analyse
from rlj_om.schema.text.outlines import outline
from rlj_om.schema.text.spellings import spellings_in
from rlj_om.schema.values.words import splitting

_MOST_GAINED_SHARE = 0.4  # of a row's terms. Putting a posting among older ones costs more than adding it at the end
_PACKED_TERMS = WordCache(lambda term: term[0].upper() + term[1:] if "a" <= term[0] <= "z" else " " + term)
_PACKED_TERM = re.compile("[A-Z ][^A-Z ]*")  # with its count


def is_full_text(index: Index) -> bool:
    """Tell whether an index is for full text. Formats 1 and 2 had a `words` index of each field for that."""
    return index.form == "text" or (index.form == "words" and not index.options.startswith(splitting("")))


def analyses_of(index: Index) -> list[str]:
    """Return the analysis of each field of a full-text index."""
    return index.options.split(",")


def field_mark(number: int) -> str:
    """Return what stands before a stem to make it a term of the index's field with this number."""
    return f".{number}." if number else ""


def texts_reader(path: Path) -> Callable[[Data], tuple[str, ...]]:
    """Return the function from a document to a field's text, or to the texts in its list."""
    read = value_reader(path)

    def texts(data: Data) -> tuple[str, ...]:
        value = read_or_none(read, data)
        if not value:
            return ()
        return tuple(value) if path.many else (value,)

    return texts


def text_tokens(index: Index) -> Callable[[Data], list[str]]:
    """Return the function that gives a row's one token, as in `5 qJ7kk CheetahAreVeriFast:2`.

    That is the number of its words, their outline, and then each term, with a count if it occurs more than once. The
    outline has a hash of each word, in order. A term is a stem, or the spelling of a word that a prefix could not
    find by its stem. Terms have no capitals, so to save room a capital stands for a space and its small letter.
    """
    fields = [
        (texts_reader(path), analysis, field_mark(number))
        for number, (path, analysis) in enumerate(zip(index.paths, analyses_of(index), strict=True))
    ]

    def tokens(data: Data) -> list[str]:
        row_outline, terms = "", []
        for texts_in, analysis, mark in fields:
            counts: Counter[str] = Counter()
            for text in texts_in(data):
                words, stems, second_stems = analysed = analyse(text, analysis)
                row_outline += outline(analysed)
                counts.update(stems)
                counts.update(second_stems.values())
                counts.update(filter(None, map(spellings_in(analysis).__getitem__, words)))
            terms += [mark + stem if count == 1 else f"{mark}{stem}:{count}" for stem, count in counts.items()]
        return [f"{len(row_outline)} {row_outline} {''.join(map(_PACKED_TERMS.__getitem__, terms))}"]

    return tokens


def changed_terms(old_token: str, new_token: str) -> str | None:
    """Return the terms whose postings an edit changes, or None if it is cheaper to post the row afresh.

    They are written as in a token, with their counts. Those that the row has lost come last, with the count 0.
    """
    (old_length, _, old_packed), (new_length, _, new_packed) = old_token.split(" ", 2), new_token.split(" ", 2)
    old_terms, new_terms = set(_PACKED_TERM.findall(old_packed)), set(_PACKED_TERM.findall(new_packed))
    gained = new_terms - old_terms  # a term with a new count is among these too
    if len(gained) > _MOST_GAINED_SHARE * len(new_terms):
        return None
    lost = _without_counts(old_terms - new_terms) - _without_counts(gained)
    rewritten = "".join(sorted(gained)) if old_length == new_length else new_packed  # a posting has its row's length
    return rewritten + "".join(f"{term}:0" for term in sorted(lost))


def _without_counts(terms: set[str]) -> set[str]:
    return {term.partition(":")[0] for term in terms}
