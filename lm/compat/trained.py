"""The released methods of `TrainedModel` that wordlm itself no longer calls."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from lm.compat.hook import CALLER_OF_A_LOST_ATTRIBUTE, warn
from lm.inference.trained import TrainedModel


def split_ids_of(trained: TrainedModel) -> Callable[[str], np.ndarray]:
    warn("TrainedModel.split_ids", "corpus.ids", CALLER_OF_A_LOST_ATTRIBUTE)
    return trained.corpus.ids


def encode_of(trained: TrainedModel) -> Callable[[Iterable[str]], Iterator[np.ndarray]]:
    warn("TrainedModel.encode", "ids", CALLER_OF_A_LOST_ATTRIBUTE)

    def encode(pieces: Iterable[str]) -> Iterator[np.ndarray]:
        return (np.array(trained.vocabulary.encode(tokens), np.int32) for tokens in trained.tokenizer.stream(pieces))

    return encode
