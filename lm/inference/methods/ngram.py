"""A Kneser-Ney 5-gram of the training text, read along with the network."""

import numpy as np
import torch
from torch import Tensor

from lm.data.ngram import KneserNey
from lm.data.vocabulary import EOS_ID
from lm.system import memory

_ORDER = 5
_BYTES_PER_TOKEN = 200  # peak memory while the n-gram is built


def build_ngram(training: np.ndarray, vocab_size: int) -> KneserNey:
    what = f"a {_ORDER}-gram of {len(training):,} tokens"
    memory.require(len(training) * _BYTES_PER_TOKEN, what, "leave out --ngram, or use a machine with more memory")
    return KneserNey(np.append(EOS_ID, training), vocab_size, _ORDER)


class NgramReader:
    """Gives the n-gram's probability of each word of a stream, whose words must come in order."""

    def __init__(self, ngram: KneserNey) -> None:
        self._ngram = ngram
        self._recent = np.array([EOS_ID])

    def probabilities(self, words: Tensor) -> Tensor:
        stream = np.concatenate([self._recent, words.cpu().numpy()])
        self._recent = stream[1 - self._ngram.order :]
        return torch.from_numpy(self._ngram.probabilities(stream)[-len(words) :]).to(words.device)
