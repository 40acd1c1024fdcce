"""Which text a model learns from, and how it becomes tokens."""

from dataclasses import dataclass
from typing import Annotated, Literal

from lm.system.schema import Count, Limit

SPLITS = ("train", "valid", "test")


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """conf/config.yaml explains the fields."""

    name: Literal["ptb", "wikitext2", "text"]
    path: str | None = None
    encoding: str = "utf-8"
    tokenizer: Literal["whitespace", "basic_english", "moses", "toktok", "spacy", "revtok", "subword"] = "whitespace"
    lowercase: bool = False
    keep_blank_lines: bool = False
    max_vocab: Annotated[int, Limit("a whole number of 3 or more", lambda n: n >= 3)] | None = None
    min_count: Count = 1
