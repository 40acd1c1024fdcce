"""`bench decode`: single steps and scoring sentences, beside onnxruntime on our own exports."""

import functools
import statistics
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch

from lm.bench import timing
from lm.bench.untrained import untrained_model
from lm.data import published
from lm.data.vocabulary import EOS_ID
from lm.inference.trained import TrainedModel
from lm.system import hardware
from lm.system.errors import UserError
from lm.text.printing import format_table

try:
    from onnxruntime import InferenceSession, SessionOptions
except ImportError as error:
    raise UserError("this benchmark needs onnxruntime; run `pip install onnxruntime`") from error

_CPU = torch.device("cpu")
_STEPS_A_TURN = 500
_REST = 0.5
_SENTENCES_A_BATCH = 128


class _Row(TypedDict):
    model: str
    case: str
    fused_ms: float
    onnxruntime_ms: float  # by the fastest way of using onnxruntime
    speedup: float
    spread: float


def _session(trained: TrainedModel, format: str) -> InferenceSession:
    options = SessionOptions()
    options.intra_op_num_threads = hardware.thread_count()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        trained.export_onnx(path, format)
        return InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _zero_state(session: InferenceSession, batch: int) -> dict[str, np.ndarray]:
    return {port.name: np.zeros((batch, port.shape[1]), np.float32) for port in session.get_inputs()[1:]}


def _step_ours(trained: TrainedModel, words: np.ndarray) -> None:
    _, state = trained.start(words.shape[1])  # this is the first step
    for ids in words[1:]:
        _, state = trained.step(ids, state)


def _step_theirs(session: InferenceSession, words: np.ndarray) -> None:
    state = _zero_state(session, words.shape[1])
    for ids in words:
        _, *parts = session.run(None, {"token": ids, **state})
        state = dict(zip(state, parts, strict=True))


def _sorted_batches(trained: TrainedModel, lines: list[str]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns batches of ids [lines, longest + 1], padded with <eos>, and their lengths, longest lines first."""
    encoded = sorted(map(trained.ids, lines), key=len, reverse=True)
    batches = []
    for first in range(0, len(encoded), _SENTENCES_A_BATCH):
        batch = encoded[first : first + _SENTENCES_A_BATCH]
        padded = [ids + [EOS_ID] * (len(batch[0]) + 1 - len(ids)) for ids in batch]
        batches.append((np.array(padded), np.array([len(ids) for ids in batch])))
    return batches


def _score_by_steps(session: InferenceSession, trained: TrainedModel, lines: list[str]) -> float:
    """Returns the total log-probability of the lines by the one-step export. A line leaves its batch when it ends."""
    total = 0.0
    for ids, lengths in _sorted_batches(trained, lines):
        state = _zero_state(session, len(ids))
        previous = np.full(len(ids), EOS_ID)
        for place in range(ids.shape[1]):
            count = int((lengths >= place).sum())
            feed = {name: rows[:count] for name, rows in {"token": previous, **state}.items()}
            log_probs, *parts = session.run(None, feed)
            state = dict(zip(state, parts, strict=True))
            previous = ids[:count, place].copy()
            total += float(log_probs[np.arange(count), previous].sum())
    return total


def _score_offline(session: InferenceSession, trained: TrainedModel, lines: list[str]) -> float:
    batches = _sorted_batches(trained, lines)
    losses = [session.run(None, {"x": ids[:, :-1].copy(), "x_lens": lengths})[0] for ids, lengths in batches]
    return -float(np.concatenate(losses).sum(dtype=np.float64))


def _compare(model: str, case: str, contenders: Mapping[str, Callable[[], object]], calls: int, seconds: float) -> _Row:
    """Times one case, and compares "fused" with the fastest other contender, each a way of using onnxruntime."""
    print(f"Timing {model}: {case}", file=sys.stderr)
    times = timing.interleave(contenders, _CPU, seconds, warmup=0, rounds=30, rest=_REST)
    medians = {name: 1000 * statistics.median(values) / calls for name, values in times.items()}
    ours = medians.pop("fused")
    theirs = min(medians.values())
    spread = max(map(timing.spread, times.values()))
    return _Row(model=model, case=case, fused_ms=ours, onnxruntime_ms=theirs, speedup=theirs / ours, spread=spread)


def _measure(preset: str, lines: list[str], seconds: float) -> list[_Row]:
    trained = untrained_model(preset)
    stepper = _session(trained, "step")
    rows = []
    for batch in (1, 10):
        words = np.random.default_rng(0).integers(len(trained.vocabulary), size=(_STEPS_A_TURN, batch))
        steps = {
            "fused": functools.partial(_step_ours, trained, words),
            "step": functools.partial(_step_theirs, stepper, words),
        }
        for warm_up in steps.values():
            warm_up()
        rows.append(_compare(preset, f"a step at batch {batch}", steps, _STEPS_A_TURN, seconds))

    scorers: dict[str, Callable[[list[str]], float]] = {
        "fused": lambda some: sum(score.logprob for score in trained.score(some)),
        "step": functools.partial(_score_by_steps, stepper, trained),
        "offline": functools.partial(_score_offline, _session(trained, "sherpa-offline"), trained),
    }
    totals = [score(lines[:_SENTENCES_A_BATCH]) for score in scorers.values()]  # also the warm-up
    np.testing.assert_allclose(totals, totals[0], rtol=1e-5)
    scoring = {name: functools.partial(score, lines) for name, score in scorers.items()}
    return [*rows, _compare(preset, f"{len(lines):,} sentences", scoring, 1, 4 * seconds)]


def main(args: Namespace) -> None:
    lines = published.penn_treebank()["train"].decode().splitlines()[: args.sentences]
    rows = [row for preset in args.models for row in _measure(preset, lines, args.seconds)]
    body = [
        [
            row["model"],
            row["case"],
            f"{row['fused_ms']:,.3f}",
            f"{row['onnxruntime_ms']:,.3f}",
            f"{row['speedup']:.2f}x",
            f"{row['spread']:.0%}",
        ]
        for row in rows
    ]
    table = format_table(list(_Row.__annotations__), body)
    timing.publish(timing.conditions(_CPU, "32-true") | {"cases": rows}, table, args)
