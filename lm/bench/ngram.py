"""`bench ngram`: the Kneser-Ney 5-gram's perplexity on Penn Treebank, and how its cost grows with the text."""

import multiprocessing
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

from lm.bench import synthetic, timing
from lm.data.config import DataConfig
from lm.data.corpus import load_corpus
from lm.data.vocabulary import EOS_ID
from lm.inference.methods.ngram import build_ngram
from lm.runs.settings import read_conf
from lm.system import memory, validation
from lm.system.environment import environment_with
from lm.text.printing import format_table

_WORDS = 10_000


def _build(training: np.ndarray, test: np.ndarray, vocab_size: int) -> dict[str, float]:
    idle_mib = memory.peak_mib()
    start = time.perf_counter()
    ngram = build_ngram(training, vocab_size)
    seconds = time.perf_counter() - start
    extra_mib = memory.peak_mib() - idle_mib
    ppl = np.exp(-np.log(ngram.probabilities(np.append(EOS_ID, test))).mean())
    return {"tokens": len(training), "seconds": seconds, "extra_mib": extra_mib, "test_ppl": float(ppl)}


def _measure(config: DataConfig) -> dict[str, float]:
    """Builds and tests the n-gram of a corpus in a new process, so that the peak memory is that of this build."""
    corpus = load_corpus(config)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        splits = [np.array(corpus.ids[split]) for split in ("train", "test")]
        return pool.submit(_build, splits[0], splits[1], len(corpus.vocabulary)).result()


def _measure_random_text(tokens: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder, environment_with(WORDLM_CACHE=folder):
        path = Path(folder) / "corpus.txt"
        synthetic.write_text(path, tokens * 10 // 9 + 1000, min(_WORDS, tokens // 20 + 1))  # a tenth is held out
        return _measure(validation.parse(DataConfig, read_conf("data/text") | {"path": str(path), "min_count": 1}))


def main(args: Namespace) -> None:
    rows = {
        "Penn Treebank": _measure(validation.parse(DataConfig, read_conf("data/ptb"))),
        "random, a tenth": _measure_random_text(args.tokens // 10),
        "random": _measure_random_text(args.tokens),
    }
    body = [
        [name, f"{row['tokens']:,}", f"{row['seconds']:.1f}", f"{row['extra_mib']:,.0f}", f"{row['test_ppl']:.1f}"]
        for name, row in rows.items()
    ]
    table = format_table(["text", "tokens", "seconds", "extra_mib", "test_ppl"], body)
    timing.publish(timing.conditions(torch.device("cpu"), "32-true") | {"texts": rows}, table, args)
