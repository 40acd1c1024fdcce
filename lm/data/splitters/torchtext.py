"""torchtext's tokenizers. The only file that knows torchtext."""

import functools
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO

from lm.data.splitters.base import Splitter
from lm.system.errors import UserError

_NEEDS = {"moses": "sacremoses", "toktok": "nltk", "spacy": "spacy", "revtok": "revtok", "subword": "revtok"}


class TorchtextSplitter(Splitter):
    """Splits with one of torchtext's tokenizers. It holds only the tokenizer's name, so that it can be pickled."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.folds_case = name == "basic_english"
        _tokenize_function(name)

    def split(self, line: str) -> list[str]:
        tokens = _tokenize_function(self._name)(" ".join(line.split()))
        return " ".join(tokens).split()

    def spans(self, line: str) -> None:
        return None


@functools.cache
def _tokenize_function(name: str) -> Callable[[str], list[str]]:
    try:
        from torchtext.data.utils import get_tokenizer

        with redirect_stdout(StringIO()):  # it prints advice before it raises
            tokenize: Callable[[str], list[str]] = get_tokenizer(name, language="blank:en" if name == "spacy" else "en")
    except ImportError as error:
        package = _NEEDS.get(name, "torchtext==0.6.0")
        raise UserError(f"data.tokenizer={name} needs {error.name}; run `pip install {package}`") from error
    return tokenize
