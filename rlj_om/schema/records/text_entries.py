"""Computes what a row puts into a full-text index. lua/text/postings.lua makes the postings from that."""

from collections import Counter
from collections.abc import Callable

from rlj_om.schema.records.record import Data, Index, read_or_none, value_reader
from rlj_om.schema.text.analyser import analyse
from rlj_om.schema.text.spellings import spellings_in
from rlj_om.schema.values.words import splitting


def is_full_text(index: Index) -> bool:
    """Tell whether an index is for full text. Formats 1 and 2 had a `words` index of each field for that."""
    return index.form == "text" or (index.form == "words" and not index.options.startswith(splitting("")))


def analyses_of(index: Index) -> list[str]:
    """Return the analysis of each field of a full-text index."""
    return index.options.split(",")


def field_mark(number: int) -> str:
    """Return what stands before a stem to make it a term of the index's field with this number."""
    return f".{number}." if number else ""


def text_tokens(index: Index) -> Callable[[Data], list[str]]:
    """Return the function that gives a row's one token, as in `5 fast:2 cheetah are veri`.

    That is the number of its words, and then each term, with a count if it occurs more than once. A term is a
    stem, or the spelling of a word that a prefix could not find by its stem.
    """
    fields = [
        (value_reader(path), path.many, analysis, field_mark(number))
        for number, (path, analysis) in enumerate(zip(index.paths, analyses_of(index), strict=True))
    ]

    def tokens(data: Data) -> list[str]:
        length, terms = 0, []
        for read, is_list, analysis, mark in fields:
            counts: Counter[str] = Counter()
            value = read_or_none(read, data)
            for text in (value if is_list else [value]) if value else ():
                words, stems, second_stems = analyse(text, analysis)
                length += len(stems)
                counts.update(stems)
                counts.update(second_stems.values())
                counts.update(filter(None, map(spellings_in(analysis).__getitem__, words)))
            terms += [mark + stem if count == 1 else f"{mark}{stem}:{count}" for stem, count in counts.items()]
        return [" ".join([str(length), *terms])]

    return tokens
