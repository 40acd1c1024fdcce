"""`bench train`: whole training steps of `train.py`, beside plain trainers and the machine's best product."""

import multiprocessing
import statistics
import tempfile
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from tqdm import tqdm

from lm.bench import contenders, synthetic, timing
from lm.kernels import abi, buffers
from lm.ops.linear import product
from lm.rnn import BACKENDS
from lm.runs.tables import format_table, plotting
from lm.system import hardware, schema, startup
from lm.system.environment import environment_with
from lm.system.errors import UserError
from lm.training.config import Config

_PRODUCT_SIZE = {"cpu": 2048, "cuda": 8192}
_TURN_SECONDS = 0.5
_SETTLE_SECONDS = 0.02  # for the last contender's threads to stop spinning


_Figures = dict[str, Any]  # what a contender reports of a turn; the keys depend on the contender


@dataclass
class _Race:
    product_gflops: dict[torch.dtype, dict[str, float]]  # the median of each way to multiply
    turns: dict[str, list[_Figures]]  # of the contenders that lasted
    failures: dict[str, str]  # why the others did not


class _Row(TypedDict):
    """One model of the report."""

    model: str
    product_gflops: float
    products: dict[str, float]
    bfloat16_products: dict[str, float]  # empty unless the trainers use them
    results: dict[str, _Figures]
    failures: dict[str, str]


def _products(device: torch.device, dtype: torch.dtype, with_ours: bool) -> dict[str, Callable[[], object]]:
    """Large products by every means at hand."""
    size = _PRODUCT_SIZE[device.type]
    a, b = torch.randn(2, size, size, device=device)
    rounded_a = a.to(dtype)
    rounded_b = b.to(dtype)
    ways: dict[str, Callable[[], object]] = {"torch.mm": lambda: rounded_a @ rounded_b}
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(rounded_b, size)
        ways["oneDNN, packed"] = lambda: torch.ops.mkldnn._linear_pointwise(rounded_a, packed, None, "none", [], "")
    if device.type == "cpu" and with_ours:
        ways["wordlm"] = lambda: product(a, b, abi.PRECISIONS.index(dtype))
    return ways


def _race(
    names: list[str],
    overrides: list[str],
    device: torch.device,
    dtypes: list[torch.dtype],
    seconds: float,
    folder: Path,
) -> _Race:
    """Rounds in which the products and then each contender take a turn."""
    context = multiprocessing.get_context("spawn")
    processes = []
    connections: dict[str, Connection] = {}
    turns: dict[str, list[_Figures]] = {name: [] for name in names}
    with_ours = any(name.startswith("fused") for name in names)
    gflop = 2 * _PRODUCT_SIZE[device.type] ** 3 / 1e9
    products = {dtype: _products(device, dtype, with_ours) for dtype in dtypes}
    rates: dict[torch.dtype, dict[str, list[float]]] = {dtype: defaultdict(list) for dtype in dtypes}
    failures = {}

    def receive(name: str) -> _Figures | None:
        """A contender that fails sends the reason in place of its figures, and leaves the race."""
        try:
            reply = connections[name].recv()
        except EOFError:
            reply = "its process died"
        if isinstance(reply, str):
            failures[name] = reply
            del connections[name]
            return None
        return reply

    try:
        for name in names:
            connections[name], theirs = context.Pipe()
            process = context.Process(target=contenders.serve, args=(name, overrides, device, folder / name, theirs))
            processes.append(process)
            with environment_with(**({} if name in contenders.PLAIN else startup.waiting_policy())):
                process.start()
            theirs.close()
            receive(name)  # it has warmed up
        deadline = time.perf_counter() + seconds
        rounds = 0
        while connections and (rounds < timing.FEWEST_ROUNDS or time.perf_counter() < deadline):
            rounds += 1
            for dtype in dtypes:
                for name, function in products[dtype].items():
                    function()
                    rates[dtype][name].append(gflop / timing.time_once(function, device))
            for name in list(connections):
                time.sleep(_SETTLE_SECONDS)
                connections[name].send(min(_TURN_SECONDS, seconds / 10))
                figures = receive(name)
                if figures is not None:
                    turns[name].append(figures)
    finally:
        for process in processes:
            process.kill()
            process.join()
        buffers.release()
    if not connections:
        raise UserError(next(iter(failures.values())))
    return _Race(
        product_gflops={dtype: _medians(rates[dtype]) for dtype in dtypes},
        turns={name: turns[name] for name in connections},
        failures=failures,
    )


def _medians(rates: dict[str, list[float]]) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in rates.items()}


def _summarise(turns: list[_Figures], flops_per_word: float, best_gflops: float) -> _Figures:
    rates = [turn["words_per_sec"] for turn in turns]
    words_per_sec = statistics.median(rates)
    gflops = words_per_sec * flops_per_word / 1e9
    return turns[-1] | {
        "words_per_sec": words_per_sec,
        "spread": timing.spread(rates),
        "gflops": gflops,
        "share_of_product": gflops / best_gflops,
        "turns": len(rates),
    }


def _measure(preset: str, names: list[str], device: torch.device, args: Namespace, folder: Path) -> _Row:
    overrides = [
        f"model={preset}",
        "data=text",
        f"data.path={folder / 'text'}",
        f"trainer.precision={args.precision}",
        *args.set,
    ]
    recipe = schema.parse(Config, contenders.settings_for(overrides)).model
    dtypes = [torch.float32]
    if args.precision == "bf16-mixed" and hardware.has_bfloat16(device.type):
        dtypes.append(torch.bfloat16)
    race = _race(names, overrides, device, dtypes, args.seconds, Path(tempfile.mkdtemp(dir=folder)))
    best_gflops = max(race.product_gflops[torch.float32].values())
    bfloat16_products = race.product_gflops.get(torch.bfloat16, {})
    results = {}
    for name, turns in race.turns.items():
        words = args.vocab_size if name in contenders.PLAIN else recipe.output_words(args.vocab_size)
        results[name] = _summarise(turns, recipe.training_flops(words), best_gflops)
        if bfloat16_products:
            results[name]["share_of_bfloat16_product"] = results[name]["gflops"] / max(bfloat16_products.values())
    if "plain" in results:
        for result in results.values():
            result["speedup"] = result["words_per_sec"] / results["plain"]["words_per_sec"]
    return {
        "model": preset,
        "product_gflops": best_gflops,
        "products": race.product_gflops[torch.float32],
        "bfloat16_products": bfloat16_products,
        "results": results,
        "failures": race.failures,
    }


def _table_line(model: str, name: str, result: _Figures) -> list[str]:
    return [
        model,
        name,
        f"{result['words_per_sec']:,.0f}",
        f"{result['spread']:.0%}",
        f"{result['speedup']:.2f}x" if "speedup" in result else "-",
        f"{result['gflops']:,.0f}",
        f"{result['share_of_product']:.0%}",
        f"{result['peak_mib']:,.0f}",
    ]


def _notes(row: _Row) -> list[str]:
    model = row["model"]
    notes = []
    for name, result in row["results"].items():
        if result.get("rnn_dtype", "torch.float32") != "torch.float32":
            notes.append(f"{model}: {name}'s recurrent layer ran in {result['rnn_dtype']}")
        if "share_of_bfloat16_product" in result:
            notes.append(
                f"{model}: {name} reached {result['share_of_bfloat16_product']:.0%} of the best bfloat16 product"
            )
    for dtype, rates in (("float32", row["products"]), ("bfloat16", row["bfloat16_products"])):
        if rates:
            listed = "; ".join(f"{name} {gflops:,.0f}" for name, gflops in rates.items())
            notes.append(f"{model}: {dtype} products, GFLOP/s: {listed}")
    for name, why in row["failures"].items():
        notes.append(f"{model}: {name} did not run: {why}")
    return notes


def _text(rows: list[_Row]) -> str:
    header = ["model", "trainer", "words/s", "spread", "vs plain", "GFLOP/s", "of best product", "peak MiB"]
    body = []
    notes = []
    for row in rows:
        body += [_table_line(row["model"], name, result) for name, result in row["results"].items()]
        notes += _notes(row)
    return "\n".join([format_table(header, body), *notes])


def _plot(rows: list[_Row], names: list[str], path: Path) -> None:
    with plotting(path, (8, 4)) as axes:
        width = 0.85 / len(names)
        for index, name in enumerate(names):
            shares = [100 * row["results"].get(name, {}).get("share_of_product", np.nan) for row in rows]
            offset = (index - (len(names) - 1) / 2) * width
            bars = axes.bar(np.arange(len(rows)) + offset, shares, width, label=name)
            axes.bar_label(bars, fmt="%.0f", fontsize="small")
        axes.set_xticks(range(len(rows)), [row["model"] for row in rows])
        axes.set(ylabel="% of the machine's best float32 product")
        axes.figure.legend(loc="outside upper center", ncols=len(names), fontsize="small", frameon=False)


def _chosen_contenders(asked: list[str] | None, device: torch.device) -> list[str]:
    known = [*contenders.PLAIN, *BACKENDS, contenders.BARE]
    if device.type != "cuda":
        known.remove("plain-captured")
    names = list(dict.fromkeys(asked or known))
    unknown = set(names) - set(known)
    if unknown:
        raise UserError(f"unknown contender {', '.join(unknown)}; use {', '.join(known)}")
    return names


def _write_corpus(folder: Path, vocab_size: int) -> None:
    folder.mkdir()
    words = vocab_size - 2  # the vocabulary adds <unk> and <eos>
    for split, tokens in (("train", 1_000_000 + vocab_size), ("valid", 100), ("test", 100)):
        synthetic.write_text(folder / f"{split}.txt", tokens, words)


def main(args: Namespace) -> None:
    device = hardware.find_device(args.device)
    hardware.set_tf32(True)
    names = _chosen_contenders(args.contenders, device)
    for preset in args.models:
        contenders.settings_for([f"model={preset}", *args.set])  # refuses a bad setting before any timing
    if args.vocab_size < 3:
        raise UserError("--vocab-size must be 3 or more")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _write_corpus(folder / "text", args.vocab_size)
        presets = tqdm(args.models, unit="model", leave=False, disable=None)
        rows = [_measure(preset, names, device, args, folder) for preset in presets]
    if args.plot:
        _plot(rows, names, args.plot)
    report = timing.conditions(device, args.precision) | {"vocab_size": args.vocab_size, "rows": rows}
    timing.publish(report, _text(rows), args)
