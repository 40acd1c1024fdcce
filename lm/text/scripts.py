"""Facts about writing systems that several readers share: curly quotes, sentence ends and missing spaces."""

import regex

STRAIGHT_QUOTES = dict.fromkeys("\u2018\u2019\u201a\u201b", "'") | dict.fromkeys("\u201c\u201d\u201e\u201f", '"')
# A character of a script that is written without spaces, or its wide punctuation.
UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}\u3001-\u303f\u30fb\u30fc\uff01-\uff60]"
)
SENTENCE_END = regex.compile(r"\p{Sentence_Terminal}")
_WITHOUT_WORD_BREAKS = regex.compile(r"\p{Line_Break=Complex_Context}")
_LONGEST_USUAL_SENTENCE = 300  # In characters. Even Thai has a few full stops, in numbers and abbreviations.


def straighten_quotes(text: str) -> str:
    """Replaces curly quotes with straight ones. Every character keeps its index."""
    for curly, straight in STRAIGHT_QUOTES.items():  # many times as fast as `translate` beyond ASCII
        text = text.replace(curly, straight)
    return text


def writes_no_sentence_ends(text: str) -> bool:
    """Returns whether the text is in a script such as Thai or Lao, which has no mark for a sentence's end."""
    is_in_such_a_script = 2 * len(_WITHOUT_WORD_BREAKS.findall(text)) > len(text)
    return is_in_such_a_script and len(SENTENCE_END.findall(text)) < len(text) / _LONGEST_USUAL_SENTENCE
