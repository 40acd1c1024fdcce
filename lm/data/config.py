"""Which text a model learns from, and how it becomes tokens."""

from dataclasses import dataclass
from typing import Annotated, Literal

from lm.system.errors import UserError
from lm.system.schema import Count, Limit

SPLITS = ("train", "valid", "test")
TokenizerName = Literal[
    "whitespace", "words", "sentencepiece", "basic_english", "moses", "toktok", "spacy", "revtok", "subword"
]


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """conf/config.yaml explains the fields."""

    name: Literal["ptb", "wikitext2", "text", "prose"]
    path: str | None = None
    encoding: str = "utf-8"
    column: str | None = None
    keyed: bool = False
    tokenizer: TokenizerName = "whitespace"
    tokenizer_model: str | None = None
    lowercase: bool = False
    keep_blank_lines: bool = False
    max_vocab: Annotated[int, Limit("a whole number of 3 or more", lambda n: n >= 3)] | None = None
    min_count: Count | None = None
    grow_vocab: bool = False
    as_written: bool = False
    rules: Literal[1, 2] = 2

    def __post_init__(self) -> None:
        if self.column is not None and self.keyed:
            raise UserError("data.column is for a table, and data.keyed for lines that start with an id; drop one")
        if self.is_published and (self.column is not None or self.keyed):
            raise UserError(
                f"data={self.name} has no columns or ids; drop data.column and data.keyed, or use data=text"
            )
        if self.tokenizer_model is not None and not self.has_pieces:
            raise UserError("data.tokenizer_model names a SentencePiece file; add data.tokenizer=sentencepiece")

    @property
    def is_published(self) -> bool:
        return self.name in ("ptb", "wikitext2")

    @property
    def has_first_rules(self) -> bool:
        """Whether it is read as wordlm 0.2 read all text: untidied, split by position, and with copies counted."""
        return self.rules == 1 or self.is_published

    @property
    def is_prose(self) -> bool:
        return self.name == "prose"

    @property
    def has_pieces(self) -> bool:
        """Whether a SentencePiece model, and not the words' counts, gives the vocabulary."""
        return self.tokenizer == "sentencepiece"
