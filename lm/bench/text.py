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
from typing import TypedDict

import torch

from lm.bench import synthetic, timing
from lm.data import published
from lm.data.config import DataConfig
from lm.data.corpus import load_corpus
from lm.data.vocabulary import EOS_ID
from lm.runs.settings import read_conf
from lm.system import memory, validation
from lm.text.printing import format_table

_WORDS = 500_000
_PROSE_WORDS = 100_000
_LINE_TOKENS = 2_000_000  # a little over 10 MB
_COLUMNS = ("tokens", "megabytes", "vocabulary", "seconds", "tokens_per_sec", "extra_mib")


class _Scoring(TypedDict):
    model: str
    sentences: int
    seconds: dict[str, float]
    speedup: float


def _tokenise(path: Path, prose: bool, column: str | None) -> dict[str, float]:
    """Tokenises a corpus, and returns its size and cost. Runs in a new process, so the peak memory is its own."""
    os.environ["WORDLM_CACHE"] = str(path.parent / "cache")
    idle_mib = memory.peak_mib()
    start = time.perf_counter()
    settings = read_conf("data/prose" if prose else "data/text") | {"path": str(path), "min_count": 1, "column": column}
    corpus = load_corpus(validation.parse(DataConfig, settings))
    seconds = time.perf_counter() - start
    tokens = sum(map(len, corpus.ids.values()))
    return {
        "tokens": tokens,
        "megabytes": sum(file.stat().st_size for file in path.iterdir()) / 1e6,
        "vocabulary": len(corpus.vocabulary),
        "seconds": seconds,
        "tokens_per_sec": tokens / seconds,
        "extra_mib": memory.peak_mib() - idle_mib,
    }


def _measure_tokenising(
    tokens: int, line_length: int = 20, prose: bool = False, parquet: bool = False
) -> dict[str, float]:
    print(f"Writing and tokenising {tokens:,} tokens", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        path = Path(folder, "corpus", "text.txt")
        path.parent.mkdir()
        words = min(_WORDS, tokens // 20 + 1)
        if prose:
            synthetic.write_prose(path, tokens, min(words, _PROSE_WORDS))
        else:
            synthetic.write_text(path, tokens, words, line_length)
        if parquet:
            synthetic.turn_into_shards(path)
        return pool.submit(_tokenise, path.parent, prose, "text" if parquet else None).result()


def _test_sentences() -> list[str]:
    return published.penn_treebank()["test"].decode().splitlines()


def _measure_scoring(preset: str) -> _Scoring:
    from lm.bench.plain import PlainModel
    from lm.bench.untrained import preset_config, untrained_model

    lines = _test_sentences()
    trained = untrained_model(preset)
    plain = PlainModel(preset_config(preset).model, len(trained.vocabulary)).eval()

    @torch.inference_mode()
    def score_plainly() -> list[float]:
        scores = []
        for line in lines:
            words = trained.ids(line)
            ids = torch.tensor([EOS_ID, *words, EOS_ID])[:, None]  # [steps, 1]
            loss = plain(ids[:-1], ids[1:])[0]
            scores.append(-float(loss))
        return scores

    scorers = {"plain": score_plainly, "fused": lambda: trained.score(lines)}
    times = timing.interleave(scorers, torch.device("cpu"), seconds=20, warmup=1, rounds=10)
    seconds = {name: statistics.median(values) for name, values in times.items()}
    return {
        "model": preset,
        "sentences": len(lines),
        "seconds": seconds,
        "speedup": seconds["plain"] / seconds["fused"],
    }


def _table(rows: dict[str, dict[str, float]]) -> str:
    body = []
    for name, row in rows.items():
        line = [name]
        for column in _COLUMNS:
            decimals = 1 if column == "seconds" else 0
            line.append(f"{row[column]:,.{decimals}f}")
        body.append(line)
    return format_table(["text", *_COLUMNS], body)


def main(args: Namespace) -> None:
    scoring = _measure_scoring(args.model)
    long_line = min(_LINE_TOKENS, args.tokens) + 100
    rows = {
        "a tenth": _measure_tokenising(args.tokens // 10 + 100),
        "whole": _measure_tokenising(args.tokens + 100),
        "Parquet shards": _measure_tokenising(args.tokens + 100, parquet=True),
        "one line": _measure_tokenising(long_line, line_length=long_line),
        "prose, a tenth": _measure_tokenising(args.tokens // 50 + 1000, prose=True),
        "prose": _measure_tokenising(args.tokens // 5 + 1000, prose=True),
    }
    summary = (
        f"Scoring {scoring['sentences']:,} Penn Treebank sentences with {args.model}: "
        f"{scoring['seconds']['fused']:.2f} s, against {scoring['seconds']['plain']:.2f} s for an nn.LSTM loop "
        f"({scoring['speedup']:.1f}x)"
    )
    report = timing.conditions(torch.device("cpu"), "32-true") | {"tokenising": rows, "scoring": scoring}
    timing.publish(report, f"{_table(rows)}\n{summary}", args)
