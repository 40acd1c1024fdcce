"""`bench text`: tokenising a large corpus, and scoring sentences beside a plain loop."""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from lm.bench import synthetic, timing
from lm.data import published
from lm.data.config import DataConfig
from lm.data.corpus import load_corpus
from lm.data.vocabulary import EOS_ID
from lm.inference.trained import TrainedModel
from lm.runs import model_folder
from lm.runs.tables import format_table
from lm.system import memory, schema

_WORDS = 500_000
_LINE_TOKENS = 2_000_000  # a little over 10 MB


def _tokenise(path: Path) -> dict[str, float]:
    """Runs in a new process, for its peak memory."""
    os.environ["WORDLM_CACHE"] = str(path.parent / "cache")
    idle, start = memory.peak_mib(), time.perf_counter()
    corpus = load_corpus(DataConfig(name="text", path=str(path)))
    seconds, tokens = time.perf_counter() - start, sum(map(len, corpus.ids.values()))
    sizes = {"tokens": tokens, "megabytes": path.stat().st_size / 1e6, "vocabulary": len(corpus.vocabulary)}
    return sizes | {"seconds": seconds, "tokens_per_sec": tokens / seconds, "extra_mib": memory.peak_mib() - idle}


def _tokenising(tokens: int, line_length: int) -> dict[str, float]:
    print(f"Writing and tokenising {tokens:,} tokens", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        path = Path(folder) / "corpus.txt"
        synthetic.write_text(path, tokens, min(_WORDS, tokens // 20 + 1), line_length)
        return pool.submit(_tokenise, path).result()


def _test_sentences() -> list[str]:
    return published.penn_treebank()["test"].decode().splitlines()


def _scoring(preset: str) -> dict[str, Any]:
    from lm.bench.contenders import settings_for
    from lm.bench.plain import PlainModel
    from lm.training.config import Config
    from lm.training.objective import initial_model

    config = schema.parse(Config, settings_for([f"model={preset}"]))
    corpus, lines = load_corpus(config.data), _test_sentences()
    with tempfile.TemporaryDirectory() as folder:
        model = initial_model(config.model, corpus.counts, "fused")
        model_folder.save(Path(folder) / "model", model, corpus.vocabulary, config.data, corpus.token_hashes)
        trained = TrainedModel.open(folder)
    plain = PlainModel(config.model, len(corpus.vocabulary)).eval()

    @torch.inference_mode()
    def loop() -> list[float]:
        sentences = (torch.tensor([EOS_ID, *corpus.vocabulary.encode(line.split()), EOS_ID])[:, None] for line in lines)
        return [-float(plain(ids[:-1], ids[1:])[0]) for ids in sentences]

    times = timing.interleave({"plain": loop, "fused": lambda: trained.score(lines)}, torch.device("cpu"), 20, 1, 10)
    seconds = {name: statistics.median(values) for name, values in times.items()}
    return {
        "model": preset,
        "sentences": len(lines),
        "seconds": seconds,
        "speedup": seconds["plain"] / seconds["fused"],
    }


def main(args: Namespace) -> None:
    scoring = _scoring(args.model)
    line = min(_LINE_TOKENS, args.tokens)
    cases = {
        "a tenth": (args.tokens // 10 + 100, 20),
        "whole": (args.tokens + 100, 20),
        "one line": (line + 100, line + 100),
    }
    rows = {name: _tokenising(*case) for name, case in cases.items()}
    columns = ("tokens", "megabytes", "vocabulary", "seconds", "tokens_per_sec", "extra_mib")
    body = [[name, *(f"{row[c]:,.{int(c == 'seconds')}f}" for c in columns)] for name, row in rows.items()]
    summary = (
        f"Scoring {scoring['sentences']:,} Penn Treebank sentences with {args.model}: "
        f"{scoring['seconds']['fused']:.2f} s, against {scoring['seconds']['plain']:.2f} s for an nn.LSTM loop "
        f"({scoring['speedup']:.1f}x)"
    )
    report = timing.conditions(torch.device("cpu"), "32-true") | {"tokenising": rows, "scoring": scoring}
    timing.publish(report, f"{format_table(['text', *columns], body)}\n{summary}", args)
