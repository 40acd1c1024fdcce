"""Loads a run's corpus. With `init_from`, it uses that model's vocabulary and checks for overlap with its text."""

import contextlib
import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lm.data.choosing import grown_vocabulary
from lm.data.corpus import Corpus, load_corpus
from lm.data.earlier_text import with_earlier_texts
from lm.data.tokenizer import Tokenizer
from lm.inference.model_corpus import ModelCorpus
from lm.runs import model_folder
from lm.runs.settings import saved_settings
from lm.system.errors import UserError
from lm.training.config import Config


class _Past(NamedTuple):
    texts: list[np.ndarray]  # the training splits that were found, except the corpus's own
    known_words: int  # the size of the smallest vocabulary that one of them was read with
    is_complete: bool


def training_corpus(config: Config) -> Corpus:
    """Loads the corpus.

    With `init_from`, words keep the ids that they have in that model. With `grow_vocab`, other words get new ids.
    """
    if config.init_from is None:
        return load_corpus(config.data)
    folder = model_folder.locate(config.init_from)
    vocabulary = model_folder.load_vocabulary(folder, model_folder.describe(folder))
    if config.data.grow_vocab and not config.data.has_pieces:
        own = load_corpus(dataclasses.replace(config.data, max_vocab=None)).vocabulary
        vocabulary = grown_vocabulary(vocabulary, own, config.data.max_vocab)
    corpus = load_corpus(config.data, vocabulary)

    past = _past_of(folder, corpus)
    if past.texts:
        tokenizer = Tokenizer(config.data, vocabulary.tokenizer_model)
        corpus = with_earlier_texts(corpus, tokenizer, past.texts, past.known_words)
    return dataclasses.replace(corpus, has_unseen_past=not past.is_complete)


def _past_of(folder: Path, corpus: Corpus) -> _Past:
    """Finds the training texts of the model in `folder` and of its ancestors, by following `init_from`.

    Only a run folder records `init_from`, so the result is incomplete if the chain reaches a model without its run.
    """
    texts = []
    known_words = len(corpus.vocabulary)
    is_complete = True
    visited = set()
    with contextlib.suppress(UserError):
        while folder not in visited:
            visited.add(folder)
            description = model_folder.describe(folder)
            vocabulary = model_folder.load_vocabulary(folder, description)
            if vocabulary.words != corpus.vocabulary.words[: len(vocabulary)]:
                break  # The folder now holds a different model, since its vocabulary does not match.
            if description.token_hashes.get("train") != corpus.token_hashes["train"]:
                try:
                    texts.append(ModelCorpus(description, vocabulary, folder).ids("train"))
                    known_words = len(vocabulary)
                except UserError:
                    is_complete = False
            run = model_folder.run_of(folder)
            if run is None:
                break
            earlier = saved_settings(run)["init_from"]
            if earlier is None:
                return _Past(texts, known_words, is_complete)
            folder = model_folder.locate(earlier)
    return _Past(texts, known_words, is_complete=False)
