"""Cuts out the part of a text that best shows why it matched a search, as HTML."""

import html
from collections import Counter
from collections.abc import Sequence

from rlj_om.schema.text.analyser import AnalysedText, analyse, word_spans
from rlj_om.schema.text.phrases import Phrase, starts_of, wanted_words

_ELLIPSIS = "…"
_MAX_EDGE = 20  # characters of punctuation that are kept before a text's first word, and after its last

Span = tuple[int, int]
Hit = tuple[int, int, int]  # the place of its first word, that after its last, and the number of its phrase


def _analyse_with_spans(text: str, analysis: str) -> tuple[AnalysedText, list[Span]]:
    """Return a text's stems, and for each the characters of the text that it comes from."""
    whole = AnalysedText([], [], {})
    spans: list[Span] = []
    for start, end in word_spans(text):
        word = analyse.__wrapped__(text[start:end], analysis)  # single words would crowd the rows out of the cache
        whole.second_stems.update({len(spans) + position: stem for position, stem in word.second_stems.items()})
        whole.words.extend(word.words)
        whole.stems.extend(word.stems)
        spans += [(start, end)] * len(word.stems)
    return whole, spans


def _best_start(hits: list[Hit], size: int, total: int) -> int:
    """Return where the `size` words start that have the most different phrases, and then the most hits."""
    inside: Counter[int] = Counter()
    best, best_range, following = (0, 0), (0, 0), 0
    for number, (start, _, phrase) in enumerate(hits):
        while following < len(hits) and (following == number or hits[following][1] <= start + size):
            inside[hits[following][2]] += 1
            following += 1
        if (len(inside), following - number) > best:
            best, best_range = (len(inside), following - number), (start, hits[following - 1][1])
        inside -= Counter([phrase])
    start, end = best_range
    margin = max(0, size - (end - start)) // 2
    return max(0, min(start - margin, total - size))


def snippet(text: str, phrases: Sequence[Phrase], analysis: str, size: int) -> str:
    """Return `size` words of a text, escaped for HTML, with each of the phrases inside `<mark>`."""
    analysed, spans = _analyse_with_spans(text, analysis)
    hits: list[Hit] = []
    for number, phrase in enumerate(phrases):
        words = wanted_words(phrase, analysis)
        hits += [(start, start + len(words), number) for start in starts_of(words, analysed)]
    hits.sort()
    first = _best_start(hits, size, len(spans))
    last = min(first + size, len(spans))
    begin, end = (spans[first][0], spans[last - 1][1]) if spans else (0, 0)
    begin = 0 if first == 0 and begin <= _MAX_EDGE else begin
    end = len(text) if last == len(spans) and len(text) - end <= _MAX_EDGE else end

    marks: list[Span] = []
    for start, stop, _ in hits:
        if start < last and stop > first:
            left, right = spans[max(start, first)][0], spans[min(stop, last) - 1][1]
            if marks and left <= marks[-1][1]:  # it touches the mark before it
                left, right = marks[-1][0], max(right, marks.pop()[1])
            marks.append((left, right))
    pieces, position = [_ELLIPSIS if begin else ""], begin
    for left, right in marks:
        pieces += (html.escape(text[position:left]), "<mark>", html.escape(text[left:right]), "</mark>")
        position = right
    return "".join([*pieces, html.escape(text[position:end]), _ELLIPSIS if end < len(text) else ""])
