"""Turns text into the stems of its words. Every index, search and snippet on either backend goes through it.

An `analysis` names a stemmer, and then any rule of case of the language's own; see `words.analysis_of`. Stored
indexes hold these stems, so a change to the stems of any text is a change to the stored format.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from rlj_om.schema.values.words import folding, stemmer

# Scripts whose words are not set apart by spaces, or not from their particles. Each character counts as a word.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Myanmar and Khmer
    "\u3005-\u3007\u3040-\u30ff\u31f0-\u31ff\uff66-\uff9f"  # Japanese
    "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese
    "\uac00-\ud7a3]"  # Korean
)
# The accents of Latin and Greek, and the vowel points of Hebrew and Arabic. Other scripts' marks spell the word.
_ACCENTS = re.compile("(?<![иу])[\u0300-\u036f]|[\u0300-\u0305\u0307-\u036f\u0591-\u05c7\u064b-\u0652\u0670]")
_PLAIN_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ħ": "h", "æ": "ae", "œ": "oe"})
_INVISIBLE = re.compile(
    "[\u00ad\u200d\u2060\u20e3\ufe00-\ufe0f\U000e0100-\U000e01ef"  # a soft hyphen, joiners, and glyph selectors
    "\u3099\u309a\uff9e\uff9f]"  # the voicing marks of kana, which normalizing makes part of the kana before them
)
_CYRILLIC = re.compile("[а-яё]")
_ASCII_WORDS = bytes(ord(chr(code).lower()) if code < 128 and chr(code).isalnum() else 32 for code in range(256))
_WORDS, _RUNS = re.compile("w[w-]*|u-*"), re.compile("w[w-]*|u[u-]*")  # in the text that `_Classes` makes
_MAX_CACHED_WORDS = 50_000
_MAX_CACHED_WORD_LENGTH = 40


class _Classes(dict[int, str]):
    """Maps each character to its class: `w` in a word, `u` unspaced, `-` invisible, or else a space."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        if _INVISIBLE.match(character):
            self[code] = "-"
        elif unicodedata.category(character)[0] in "LNM":  # `\w` would split a word at each Hindi vowel sign
            self[code] = "u" if _UNSPACED.match(character) else "w"
        else:
            self[code] = " "
        return self[code]


class _Spacing(dict[int, str]):
    """Maps each character to a text such that splitting at spaces leaves the words."""

    def __missing__(self, code: int) -> str:
        self[code] = {"w": chr(code), "u": f" {chr(code)} ", "-": "", " ": " "}[_CLASSES[code]]
        return self[code]


class _Symbols(dict[int, str]):
    """Maps to a space each symbol that normalizing would spell out, such as ™, which must not join its neighbour."""

    def __missing__(self, code: int) -> str:
        classes = unicodedata.normalize("NFKC", chr(code)).translate(_CLASSES)
        is_spelled_out = _CLASSES[code] == " " and len(classes) > 1 and "w" in classes
        self[code] = " " if is_spelled_out else chr(code)
        return self[code]


_CLASSES, _SPACING, _SYMBOLS = _Classes(), _Spacing(), _Symbols()


def normalized(text: str) -> str:
    """Return a text in Unicode's compatibility form, in which symbols still part its words."""
    if unicodedata.is_normalized("NFKC", text):
        return text
    return unicodedata.normalize("NFKC", text.translate(_SYMBOLS))


def is_unspaced(word: str) -> bool:
    """Tell whether a word is a character of a script that needs no spaces."""
    return bool(_UNSPACED.match(word))


def word_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield where each word of a text starts and ends."""
    return (match.span() for match in _WORDS.finditer(text.translate(_CLASSES)))


def runs(text: str) -> list[str]:
    """Return a text's words as they are written, with each run of an unspaced script left in one piece."""
    return [text[match.start() : match.end()] for match in _RUNS.finditer(text.translate(_CLASSES))]


def folded_words(text: str, analysis: str) -> list[str]:
    """Return a text's words without their case, but still with their accents."""
    case_rule = analysis.partition(" ")[2]
    if text.isascii() and not case_rule:
        return text.encode().translate(_ASCII_WORDS).decode().split()
    folded = folding(case_rule)(normalized(text))
    if not case_rule:  # the capital of ı is I, which has just become i
        folded = folded.replace("ı", "i")
    return folded.translate(_SPACING).split()


def without_accents(word: str) -> str:
    """Return a word that has no case without its accents. The Cyrillic й and ў are letters of their own."""
    if word.isascii():
        return word
    bare = _ACCENTS.sub("", unicodedata.normalize("NFD", word))
    return unicodedata.normalize("NFC", bare).translate(_PLAIN_LETTERS) or word


def stem_words(words: list[str], analysis: str) -> list[str]:
    """Return the stem of each word. In an English field, Cyrillic words are stemmed as Russian."""
    language = analysis.partition(" ")[0]
    stems: list[str] = stemmer(language).stemWords(words)
    if language == "english" and _CYRILLIC.search("".join(words)):
        stems = stemmer("russian").stemWords(stems)
    return [stem or word for stem, word in zip(stems, words, strict=True)]


def _accented_stem(word: str, analysis: str) -> str:
    """Stem a word as it is, and take off the accents afterwards."""
    return without_accents(stem_words([word], analysis)[0])


def first_stem(word: str, analysis: str) -> str:
    """Stem a word without its accents."""
    return _accented_stem(without_accents(word), analysis)


class WordCache(dict[str, str]):
    """Maps words to what a function gives for them, and remembers a limited number of the results."""

    def __init__(self, function: Callable[[str], str]) -> None:
        self._function = function

    def __missing__(self, word: str) -> str:
        result = self._function(word)
        if len(self) >= _MAX_CACHED_WORDS:
            self.clear()
        if len(word) <= _MAX_CACHED_WORD_LENGTH:
            self[word] = result
        return result


@cache
def _stem_cache(stem_of: Callable[[str, str], str], analysis: str) -> WordCache:
    return WordCache(lambda word: stem_of(word, analysis))


class AnalysedText(NamedTuple):
    """A text's words and their stems, in order.

    Stemming a word without its accents makes `mangée` match `mangee`, but most stemmers need the accents to see
    that it is a form of `manger`. So such a word has a second stem, and is found by either.
    """

    words: list[str]  # without their case
    stems: list[str]
    second_stems: dict[int, str]  # by position


def has_second_stems(analysis: str) -> bool:
    """Tell whether accents can change a word's stem."""
    return analysis != "english"


@lru_cache(maxsize=256)  # a row is asked about for each word of a search, and again for its rank
def analyse(text: str, analysis: str) -> AnalysedText:
    """Return the stems of a text's words."""
    words = folded_words(text, analysis)
    stems = list(map(_stem_cache(first_stem, analysis).__getitem__, words))
    if not has_second_stems(analysis) or text.isascii():
        return AnalysedText(words, stems, {})
    others = enumerate(map(_stem_cache(_accented_stem, analysis).__getitem__, words))
    return AnalysedText(words, stems, {position: stem for position, stem in others if stem != stems[position]})
