"""Which text a model learns from, and how it becomes tokens."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, StrictBool, StrictFloat, StrictInt

from lm.system.errors import UserError
from lm.system.fields import Count, Role, Whole, setting
from lm.text.languages import language_code
from lm.text.layout import NEWEST_RULES, Layout

SPLITS = ("train", "valid", "test")
TASKS = ("parity", "recall", "permutations")
LONGER = "longer"  # the further text of a task
VALID_PART = "valid_part"  # what a long epoch is validated on meanwhile
_NAME_OF_A_TEXT = re.compile(rf"(?!(train|valid|{VALID_PART}|test|test_known)$)[A-Za-z_][\w-]*")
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

    name: Literal["ptb", "wikitext2", "text", "prose", "parity", "recall", "permutations"] = setting(
        "`ptb`, `wikitext2`, `text` (one sentence a line), `prose`, `parity`, `recall` or `permutations`",
        Role.INDIRECT,
        fixed=True,
    )
    path: str | None = setting(
        "a file, a folder, an archive or a glob, which wordlm splits; or a folder with train, valid and test",
        Role.INDIRECT,
        path=True,
        default=None,
    )
    encoding: str = setting("the files' encoding; a byte-order mark overrides it", Role.INDIRECT, default="utf-8")
    column: str | None = setting(
        "the text is this column of a CSV, TSV, JSON Lines, Parquet or .xlsx file",
        Role.INDIRECT,
        default=None,
        fixed=True,
    )
    keyed: StrictBool = setting(
        "each line starts with an id, as in Kaldi's files", Role.INDIRECT, default=False, fixed=True
    )
    tokenizer: TokenizerName = setting(
        "`whitespace`, `words`, `characters`, `sentencepiece`, or one of torchtext's",
        Role.INDIRECT,
        default="whitespace",
        fixed=True,
    )
    tokenizer_model: str | None = setting(
        "a SentencePiece file; by default one of `max_vocab` pieces, or 8000, is trained",
        Role.INDIRECT,
        path=True,
        default=None,
        fixed=True,
    )
    language: str = setting(
        "a code such as `de`, for splitting sentences and folding case", Role.INDIRECT, default="en", fixed=True
    )
    lowercase: StrictBool = setting("read every letter as lower case", Role.INDIRECT, default=False, fixed=True)
    keep_blank_lines: StrictBool = setting(
        "count a blank line as one `<eos>`", Role.INDIRECT, default=False, fixed=True
    )
    max_vocab: VocabularySize | None = setting(
        "the most words in the vocabulary, with `<eos>` and `<unk>`", Role.INDIRECT, default=None, fixed=True
    )
    min_count: Count | None = setting(
        "rarer words become `<unk>`; by default 2, or 1 if your splits already share one vocabulary",
        Role.INDIRECT,
        default=None,
        fixed=True,
    )
    grow_vocab: StrictBool = setting(
        "with `init_from`, add this text's words to that model's", Role.INDIRECT, default=False, fixed=True
    )
    as_written: StrictBool = setting(
        "read every file as plain text, whatever it is called or looks like", Role.INDIRECT, default=False, fixed=True
    )
    rules: Annotated[StrictInt, Field(ge=1, le=NEWEST_RULES), "1, 2 or 3"] = setting(
        "the version of the rules for tidying and splitting text; a saved run keeps its own",
        Role.INDIRECT,
        default=NEWEST_RULES,
        fixed=True,
    )
    context: Literal["stream", "line"] = setting(
        "`stream` carries the state from line to line; with `line`, each line is read alone",
        default="stream",
        fixed=True,
    )
    answer_mark: str | None = setting(
        "with `context=line`: this token stands before each answer, and only answers count",
        Role.INDIRECT,
        default=None,
        fixed=True,
    )
    also: dict[str, str] = setting(
        "extra texts to validate on, as in `+data.also.news=news.txt`", Role.SHOWN, path=True, default_factory=dict
    )
    fraction: Annotated[StrictFloat, Field(gt=0, le=1), "a number above 0 and up to 1"] = setting(
        "train on this share of the training split", Role.INDIRECT, default=1.0, fixed=True
    )
    lines: Count | None = setting("how many lines a built-in task trains on", Role.INDIRECT, default=None, fixed=True)
    length: Count | None = setting(
        "the most bits, pairs or permutations in a task's line", Role.INDIRECT, default=None, fixed=True
    )
    longer_length: Count | None = setting(
        "the same for the task's extra text `longer`", Role.INDIRECT, default=None, fixed=True
    )
    symbols: Annotated[StrictInt, Field(ge=2), "a whole number of 2 or more"] | None = setting(
        "how many keys and values `recall` has, or how many things `permutations` permutes",
        Role.INDIRECT,
        default=None,
        fixed=True,
    )
    seed: Whole | None = setting("the seed that a task's lines are drawn from", Role.INDIRECT, default=None, fixed=True)

    def __post_init__(self) -> None:
        language_code(self.language)
        if self.answer_mark is not None and self.context != "line":
            raise UserError("data.answer_mark is for lines that are each an example; add data.context=line")
        if self.is_task and self.path is not None:
            raise UserError(f"data={self.name} is made from a seed; drop data.path, or use data=text for your own task")
        for name in self.also:
            if not _NAME_OF_A_TEXT.fullmatch(name) or (self.is_task and name == LONGER):
                raise UserError(
                    f"data.also.{name} cannot be a further text's name; give another, of letters and digits"
                )
        if self.column is not None and self.keyed:
            raise UserError("data.column is for a table, and data.keyed for lines that start with an id; drop one")
        if self.is_published and (self.column is not None or self.keyed):
            raise UserError(
                f"data={self.name} has no columns or ids; drop data.column and data.keyed, or use data=text"
            )
        if self.tokenizer_model is not None and not self.has_pieces:
            raise UserError("data.tokenizer_model names a SentencePiece file; add data.tokenizer=sentencepiece")

    @property
    def is_task(self) -> bool:
        return self.name in TASKS

    @property
    def by_line(self) -> bool:
        return self.context == "line"

    @property
    def is_published(self) -> bool:
        return self.name in ("ptb", "wikitext2")

    @property
    def has_first_rules(self) -> bool:
        """Whether the text is read as wordlm 0.2 read it: untidied, split by position, and with copies counted."""
        return self.rules == 1 or self.is_published

    @property
    def training_rules(self) -> int:
        return 1 if self.has_first_rules else self.rules

    def layout_to_score(self, prose: bool, column: str | None = None, keyed: bool = False) -> Layout:
        """Returns the layout in which a model of this text reads another. No text is scored by the first rules."""
        return Layout(prose, column, keyed, self.language, max(self.rules, 2))

    @property
    def is_prose(self) -> bool:
        return self.name == "prose"

    @property
    def has_pieces(self) -> bool:
        """Whether a SentencePiece model, and not the words' counts, gives the vocabulary."""
        return self.tokenizer == "sentencepiece"
