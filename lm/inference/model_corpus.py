"""The corpus that a saved model was trained on, read again from where training found it."""

import contextlib
import dataclasses
from functools import cached_property
from pathlib import Path

import numpy as np

from lm.data.answers import MARK_ID
from lm.data.config import SPLITS
from lm.data.corpus import Corpus, load_corpus
from lm.data.encoding import measure_training_split
from lm.data.sources import find_sources
from lm.data.text_measure import TextMeasure
from lm.data.vocabulary import Vocabulary
from lm.inference.methods.tuning import check_method
from lm.runs import text_paths
from lm.runs.model_folder import Description, run_of
from lm.system.errors import UserError


class ModelCorpus:
    """Gives access to the splits of a saved model's corpus. Nothing is read until a split is wanted."""

    def __init__(self, description: Description, vocabulary: Vocabulary, folder: Path) -> None:
        paths = text_paths.find(run_of(folder), description.token_hashes, description.data.path)
        self._places = [dataclasses.replace(description.data, path=path) for path in paths]
        self._data = self._places[0] if paths else dataclasses.replace(description.data, path=None)
        self._saved_hashes = description.token_hashes
        self._vocabulary = vocabulary

    @cached_property
    def _corpus(self) -> Corpus:
        """The first copy of the text that is unchanged, or else the first copy."""
        for place in self._places:
            with contextlib.suppress(UserError):
                corpus = load_corpus(place, self._vocabulary)
                if corpus.token_hashes == self._saved_hashes:
                    self._data = place
                    return corpus
        if self._data.path is None and not (self._data.is_published or self._data.is_task):
            raise UserError(
                "a model does not say where its text is, and neither its run nor this machine's cache is here to tell; "
                "give the run's folder, or evaluate --text FILE"
            )
        try:
            return load_corpus(self._data, self._vocabulary)
        except UserError as error:
            cause = str(error).partition(";")[0]
            raise UserError(
                f"cannot read this model's corpus: {cause}; put it back, or evaluate --text FILE"
            ) from error

    def is_unchanged(self, split: str) -> bool:
        return self._corpus.token_hashes[split] == self._saved_hashes.get(split)

    def ids(self, split: str) -> np.ndarray:
        if split not in SPLITS:
            raise UserError(f"there is no split {split}; use one of {', '.join(SPLITS)}")
        if not self.is_unchanged(split):
            raise UserError(
                f"the {split} text at {self._data.path} has changed since training; restore it, or evaluate --text FILE"
            )
        return self._corpus.ids[split]

    def marked_ids(self, split: str) -> np.ndarray:
        """Returns the split's ids with MARK_ID put back before each answer."""
        ids = self.ids(split)
        answers = self._corpus.answers.get(split)
        return ids if answers is None else np.insert(ids, np.flatnonzero(answers), MARK_ID)

    def measure(self, split: str) -> TextMeasure | None:
        """Returns the sizes for bits per byte, or None if the split has answers or `data.fraction` has cut it."""
        if self._corpus.answers or (split == "train" and self._data.fraction < 1):
            return None
        if split in self._corpus.measures:
            return self._corpus.measures[split]
        return measure_training_split(find_sources(self._data)[0], self._data, self._vocabulary)

    def check_can_tune(self, method: str) -> None:
        """Refuses a method of evaluation whose splits are missing or have changed."""
        check_method(method)
        if method != "static" and self._data.by_line:
            raise UserError(
                f"the method {method} needs running text, but this model reads each line alone; evaluate without it"
            )
        if method != "static":
            self.ids("valid")
        if "ngram" in method:
            self.ids("train")
