"""A tokenised corpus: memory-mapped ids, cached by the text's content and the options."""

import dataclasses
import hashlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from filelock import FileLock

from lm.data.answers import Text, text_of
from lm.data.config import SPLITS, DataConfig
from lm.data.encoding import ID, SplitSummary, encode_corpus
from lm.data.fraction import passages_of
from lm.data.further_texts import further_texts, hash_of
from lm.data.published import digest
from lm.data.sources import Source, find_sources
from lm.data.splitters import pieces
from lm.data.text_measure import TextMeasure
from lm.data.vocabulary import EXTRA_FILES, UNK_ID, Vocabulary
from lm.system import atomic
from lm.system.cache import cache_folder
from lm.system.errors import UserError

_CACHE_VERSION = 5
_LEAST_SHOWN = 0.0001
_FILES = ("vocab.txt", "counts.ids", "splits.json", *(f"{split}.ids" for split in SPLITS))


@dataclass(frozen=True)
class Corpus:
    vocabulary: Vocabulary
    ids: dict[str, np.ndarray]  # by split
    counts: np.ndarray  # how often each word occurs in the training split
    unknown: dict[str, int]
    token_hashes: dict[str, str]
    file_hashes: dict[str, str]
    literal_unknown: dict[str, int] = field(default_factory=dict)
    measures: dict[str, TextMeasure] = field(default_factory=dict)  # for the validation and test splits
    overlap: dict[str, float] = field(default_factory=dict)  # the share of each of those that training has too
    has_unseen_past: bool = False  # The `init_from` model may have trained on text that `overlap` does not cover.
    answers: dict[str, np.ndarray] = field(default_factory=dict)  # by split, whether each token is an answer
    further: dict[str, Text] = field(default_factory=dict)  # the extra validation texts, by name

    def text(self, split: str) -> Text:
        return Text(self.ids[split], self.answers.get(split))

    def known_overlap(self) -> dict[str, float | None]:
        """Returns `overlap`, or None for both held-out splits if it is only a lower bound."""
        return dict.fromkeys(["valid", "test"]) if self.has_unseen_past else dict(self.overlap)

    def unknown_rates(self) -> dict[str, float]:
        return {split: self.unknown[split] / max(len(ids), 1) for split, ids in self.ids.items()}

    def summary(self) -> list[str]:
        lines = []
        for split, ids in self.ids.items():
            line = f"{split:<5} {len(ids):>13,} tokens   vocabulary {len(self.vocabulary):,}"
            line += f"   unknown {self.unknown_rates()[split]:.2%}"
            if split in self.answers:
                line += f"   answers {np.count_nonzero(self.answers[split]):,}"
            if self.has_unseen_past and split != "train":
                least = self.overlap.get(split, 0)
                line += f"   also in train {least:.2%} or more" if least >= _LEAST_SHOWN else "   also in train unknown"
            elif split in self.overlap:
                line += f"   also in train {self.overlap[split]:.2%}"
            lines.append(line)
        for name, text in self.further.items():
            lines.append(f"{name}: {len(text.ids):,} tokens   unknown {np.mean(text.ids == UNK_ID):.2%}")
        if self.has_unseen_past:
            lines.append(
                "The overlap with training is not fully known. "
                "To measure it, init_from= needs the earlier model's run folder and training text."
            )
        return lines


def load_corpus(config: DataConfig, vocabulary: Vocabulary | None = None) -> Corpus:
    """Returns the corpus that `config` names from the cache, tokenising it first if the cache lacks it.

    With `vocabulary`, words get its ids in place of those that the training split would give.
    """
    corpus = _whole_corpus(config, vocabulary)
    if config.answer_mark is not None:
        corpus = _with_answers(corpus, config.answer_mark)
    if config.fraction < 1:
        corpus = _with_part_of_training(corpus, config)
    return dataclasses.replace(corpus, further=further_texts(config, corpus.vocabulary))


def _with_answers(corpus: Corpus, mark: str) -> Corpus:
    """Removes the answer marks. It also drops `measures`, since bits per byte is meaningless for answers alone."""
    texts = {split: text_of(ids, mark, f"the {split} text") for split, ids in corpus.ids.items()}
    ids = {split: text.ids for split, text in texts.items()}
    answers = {split: text.answers for split, text in texts.items() if text.answers is not None}
    return dataclasses.replace(corpus, ids=ids, answers=answers, measures={})


def _with_part_of_training(corpus: Corpus, config: DataConfig) -> Corpus:
    whole = corpus.text("train")
    passages = passages_of(whole.ids, config.fraction, config.by_line)
    ids, answers = (None if each is None else np.concatenate([each[passage] for passage in passages]) for each in whole)
    assert ids is not None
    counts = np.bincount(ids, minlength=len(corpus.vocabulary))
    literal_share = corpus.literal_unknown["train"] / max(corpus.unknown["train"], 1)
    return dataclasses.replace(
        corpus,
        ids=corpus.ids | {"train": ids},
        answers=corpus.answers if answers is None else corpus.answers | {"train": answers},
        counts=counts,
        unknown=corpus.unknown | {"train": int(counts[UNK_ID])},
        literal_unknown=corpus.literal_unknown | {"train": round(literal_share * counts[UNK_ID])},
        token_hashes=corpus.token_hashes | {"train": hash_of(Text(ids, answers))},
    )


def _whole_corpus(config: DataConfig, vocabulary: Vocabulary | None) -> Corpus:
    sources, file_hashes = find_sources(config)
    if vocabulary is not None:
        vocabulary = vocabulary.without_other_words()
    if vocabulary is not None and config.tokenizer_model is None:  # a tokenizer file that is named may have gone
        own = _cache_entry(config, None, file_hashes)
        if _is_whole(own) and (corpus := _read_entry(own, file_hashes)).vocabulary.is_same(vocabulary):
            return corpus
    folder = _cache_entry(config, vocabulary, file_hashes)
    if _is_whole(folder):  # reading a complete entry needs no lock, so a warm cache may be read-only
        return _read_entry(folder, file_hashes)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock")).acquire()
    except OSError as error:
        raise UserError(
            f"cannot write {folder.parent} ({error.strerror}); set WORDLM_CACHE to another folder"
        ) from error
    with lock:
        if not _is_whole(folder):
            _write_entry(folder, sources, config, vocabulary)
        return _read_entry(folder, file_hashes)


def _cache_entry(config: DataConfig, vocabulary: Vocabulary | None, file_hashes: dict[str, str]) -> Path:
    options = dataclasses.asdict(config) | dict.fromkeys(["path", "tokenizer_model", "context", "also", "fraction"])
    given: object = None
    if vocabulary is not None:
        given = [vocabulary.digest(), vocabulary.extra_hashes()]
    elif config.tokenizer_model is not None:
        given = digest(pieces.read_model(Path(config.tokenizer_model)))
    key = json.dumps([_CACHE_VERSION, file_hashes, options, given], sort_keys=True)
    return cache_folder() / "corpora" / hashlib.sha256(key.encode()).hexdigest()[:24]


def _write_entry(
    folder: Path, sources: Mapping[str, Source], config: DataConfig, vocabulary: Vocabulary | None
) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        splits = encode_corpus(sources, config, vocabulary, folder)
        atomic.write_json(folder / "splits.json", splits)
        atomic.write_json(folder / "manifest.json", _hashes(folder))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _read_entry(folder: Path, file_hashes: dict[str, str]) -> Corpus:
    splits: dict[str, SplitSummary] = json.loads((folder / "splits.json").read_bytes())
    return Corpus(
        vocabulary=Vocabulary.load(folder / "vocab.txt", _extra_files(folder)),
        ids={split: _map_ids(folder / f"{split}.ids", splits[split]["tokens"]) for split in SPLITS},
        counts=np.fromfile(folder / "counts.ids", "<i8"),
        unknown={split: splits[split]["unknown"] for split in SPLITS},
        token_hashes={split: splits[split]["hash"] for split in SPLITS},
        file_hashes=file_hashes,
        literal_unknown={split: splits[split]["literal_unknown"] for split in SPLITS},
        measures={
            split: TextMeasure(**summary["measure"]) for split, summary in splits.items() if "measure" in summary
        },
        overlap={split: summary["overlap"] for split, summary in splits.items() if "overlap" in summary},
    )


def _extra_files(folder: Path) -> list[str]:
    return [name for name in EXTRA_FILES if (folder / name).exists()]


def _map_ids(path: Path, tokens: int) -> np.ndarray:
    if not tokens:  # an empty file cannot be mapped
        return np.zeros(0, ID)
    return np.memmap(path, ID, "r")


def _hashes(folder: Path) -> dict[str, str]:
    return {name: digest(folder / name) for name in [*_FILES, *_extra_files(folder)]}


def _is_whole(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / "manifest.json").read_bytes()) == _hashes(folder))
    except (OSError, ValueError):
        return False
