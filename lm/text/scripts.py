"""Facts about writing systems that several readers share: curly quotes, and scripts written without spaces."""

import regex

STRAIGHT_QUOTES = dict.fromkeys("\u2018\u2019\u201a\u201b", "'") | dict.fromkeys("\u201c\u201d\u201e\u201f", '"')
# A character of a script that is written without spaces, or its wide punctuation.
UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}\u3001-\u303f\u30fb\u30fc\uff01-\uff60]"
)


def straighten_quotes(text: str) -> str:
    """Replaces curly quotes with straight ones. Every character keeps its index."""
    for curly, straight in STRAIGHT_QUOTES.items():  # many times as fast as `translate` beyond ASCII
        text = text.replace(curly, straight)
    return text
