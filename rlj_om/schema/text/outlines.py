"""Makes the outline of a text, from which an index can tell that the text lacks a phrase.

An outline has one character for each word, which is a hash of the word's stem. Where a text has a phrase, its outline
has the characters of the phrase's words in a row. Many stems share a character, so the reverse is only likely.
"""

import string
from collections.abc import Sequence
from zlib import crc32

from rlj_om.schema.text.analyser import AnalysedText, WordCache, has_second_stems
from rlj_om.schema.text.phrases import WantedWord

# None of these has a meaning in Lua's patterns. They are part of the stored format.
_CHARACTERS = string.ascii_letters + string.digits + "!\"#&',/:;<=>@\\_`{|}"
_TWO_STEMS = "~"  # stands for a word whose accents give it a second stem, since either may be searched for
_MOST_WORDS_IN_A_PATTERN = 16  # more would rule out little, and a script may try them all at each place of an outline

_CHARACTER_OF_STEM = WordCache(lambda stem: _CHARACTERS[crc32(stem.encode()) % len(_CHARACTERS)])


def outline(text: AnalysedText) -> str:
    """Return a text's outline."""
    characters = list(map(_CHARACTER_OF_STEM.__getitem__, text.stems))
    for position in text.second_stems:
        characters[position] = _TWO_STEMS
    return "".join(characters)


def _word_pattern(word: WantedWord, analysis: str) -> str:
    """Return the Lua pattern for the characters that a wanted word can have in an outline."""
    if word.prefix:
        return "."
    characters = "".join(sorted({_CHARACTER_OF_STEM[stem] for stem in word.stems}))
    if has_second_stems(analysis):
        characters += _TWO_STEMS
    return characters if len(characters) == 1 else f"[{characters}]"


def phrase_pattern(words: Sequence[WantedWord], analysis: str) -> str:
    """Return the Lua pattern that is found in an outline wherever its text has these words one after another."""
    return "".join(_word_pattern(word, analysis) for word in words[:_MOST_WORDS_IN_A_PATTERN])
