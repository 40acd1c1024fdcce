"""Which text a model learns from, and how it becomes tokens."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, StrictBool, StrictInt

from lm.system.errors import UserError
from lm.system.fields import Count, setting

SPLITS = ("train", "valid", "test")
VocabularySize = Annotated[StrictInt, Field(ge=3), "a whole number of 3 or more"]
TokenizerName = Literal[
    "whitespace",
    "words",
    "characters",
    "sentencepiece",
    "basic_english",
    "moses",
    "toktok",
    "spacy",
    "revtok",
    "subword",
]


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """The `data` section of the settings."""

    name: Literal["ptb", "wikitext2", "text", "prose"] = setting(
        "`ptb`, `wikitext2`, `text` (one sentence a line) or `prose`", fixed=True
    )
    path: str | None = setting(
        "a file, a folder of documents or a glob, split 90/5/5; or a folder with train, valid and test", default=None
    )
    encoding: str = setting("of the files; a byte-order mark overrides it", default="utf-8")
    column: str | None = setting(
        "the text is this column of a CSV, TSV, JSON Lines or .xlsx file", default=None, fixed=True
    )
    keyed: StrictBool = setting("each line starts with an id, as in Kaldi's files", default=False, fixed=True)
    tokenizer: TokenizerName = setting(
        "`whitespace`, `words`, `characters`, `sentencepiece`, or one of torchtext's", default="whitespace", fixed=True
    )
    tokenizer_model: str | None = setting(
        "a SentencePiece file; by default one of `max_vocab` pieces, or 8000, is trained", default=None, fixed=True
    )
    lowercase: StrictBool = setting("read every letter as lower case", default=False, fixed=True)
    keep_blank_lines: StrictBool = setting("count a blank line as one `<eos>`", default=False, fixed=True)
    max_vocab: VocabularySize | None = setting(
        "the most words in the vocabulary, with `<eos>` and `<unk>`", default=None, fixed=True
    )
    min_count: Count | None = setting(
        "rarer words become `<unk>`; by default 2, or 1 if your own splits share a closed vocabulary",
        default=None,
        fixed=True,
    )
    grow_vocab: StrictBool = setting(
        "with `init_from`, add this text's words to that model's", default=False, fixed=True
    )
    as_written: StrictBool = setting(
        "read every file as plain text, whatever it is called or looks like", default=False, fixed=True
    )
    rules: Annotated[StrictInt, Field(ge=1, le=2), "1 or 2"] = setting(
        "how text is tidied and split; runs of wordlm 0.2 and before keep 1", default=2, fixed=True
    )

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
        """Whether the text is read as wordlm 0.2 read it: untidied, split by position, and with copies counted."""
        return self.rules == 1 or self.is_published

    @property
    def is_prose(self) -> bool:
        return self.name == "prose"

    @property
    def has_pieces(self) -> bool:
        """Whether a SentencePiece model, and not the words' counts, gives the vocabulary."""
        return self.tokenizer == "sentencepiece"
