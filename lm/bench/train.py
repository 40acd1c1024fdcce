"""`bench train`: whole training steps of `train.py`, beside plain trainers and the machine's best product."""

import multiprocessing
import statistics
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from lm.bench import contenders, synthetic, timing
from lm.kernels import buffers
from lm.ops.linear import product
from lm.rnn import BACKENDS
from lm.runs.tables import format_table, plotting
from lm.system import hardware, schema
from lm.system.errors import UserError
from lm.training.config import Config

_TURN_SECONDS = 0.5
_SETTLE_SECONDS = 0.02  # for the last contender's threads to stop spinning


def _products(device: torch.device, with_ours: bool) -> tuple[float, dict[str, Callable[[], object]]]:
    """Large float32 products by every means at hand, and their GFLOP."""
    size = 8192 if device.type == "cuda" else 2048
    a, b = torch.randn(2, size, size, device=device)
    ways: dict[str, Callable[[], object]] = {"torch.mm": lambda: a @ b}
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(b, size)
        ways["oneDNN, packed"] = lambda: torch.ops.mkldnn._linear_pointwise(a, packed, None, "none", [], "")
    if device.type == "cpu" and with_ours:
        ways["wordlm"] = lambda: product(a, b)
    return 2 * size**3 / 1e9, ways


def _race(names: list[str], overrides: list[str], device: torch.device, seconds: float, folder: Path) -> dict[str, Any]:
    """Rounds in which the products and then each contender take a turn."""
    context, processes = multiprocessing.get_context("spawn"), []
    connections: dict[str, Any] = {}
    replies: dict[str, list[Any]] = {name: [] for name in names}
    gflop, products = _products(device, with_ours=any(name.startswith("fused") for name in names))
    rates: dict[str, list[float]] = {name: [] for name in products}
    failures = {}

    def receive(name: str) -> Any:
        try:
            reply = connections[name].recv()
        except EOFError:
            reply = "its process died"
        if isinstance(reply, str):
            failures[name] = reply
            del connections[name]
        return reply

    try:
        for name in names:
            connections[name], theirs = context.Pipe()
            processes.append(
                context.Process(target=contenders.serve, args=(name, overrides, device, folder / name, theirs))
            )
            processes[-1].start()
            theirs.close()
            receive(name)  # it has warmed up
        deadline, rounds = time.perf_counter() + seconds, 0
        while connections and (rounds < timing.FEWEST_ROUNDS or time.perf_counter() < deadline):
            rounds += 1
            for name, function in products.items():
                function()
                rates[name].append(gflop / timing.time_once(function, device))
            for name in list(connections):
                time.sleep(_SETTLE_SECONDS)
                connections[name].send(min(_TURN_SECONDS, seconds / 10))
                replies[name].append(receive(name))
    finally:
        for process in processes:
            process.kill()
            process.join()
        buffers.release()
    if not connections:
        raise UserError(next(iter(failures.values())))
    medians = {name: statistics.median(values) for name, values in rates.items()}
    return {"products": medians, "replies": {name: replies[name] for name in connections}, "failures": failures}


def _measure(preset: str, names: list[str], device: torch.device, args: Namespace, folder: Path) -> dict[str, Any]:
    overrides = [
        f"model={preset}",
        "data=text",
        f"data.path={folder / 'text'}",
        f"trainer.precision={args.precision}",
        *args.set,
    ]
    recipe = schema.parse(Config, contenders.settings_for(overrides)).model
    race = _race(names, overrides, device, args.seconds, Path(tempfile.mkdtemp(dir=folder)))
    best, results = max(race["products"].values()), {}
    for name, replies in race["replies"].items():
        rates = [reply["words_per_sec"] for reply in replies]
        words = args.vocab_size if name in contenders.PLAIN else recipe.output_words(args.vocab_size)
        gflops = statistics.median(rates) * recipe.training_flops(words) / 1e9
        results[name] = replies[-1] | {"words_per_sec": statistics.median(rates), "spread": timing.spread(rates)}
        results[name] |= {"gflops": gflops, "share_of_product": gflops / best, "turns": len(rates)}
    if "plain" in results:
        for result in results.values():
            result["speedup"] = result["words_per_sec"] / results["plain"]["words_per_sec"]
    return {
        "model": preset,
        "product_gflops": best,
        "products": race["products"],
        "results": results,
        "failures": race["failures"],
    }


def _text(rows: list[dict[str, Any]]) -> str:
    header = ["model", "trainer", "words/s", "spread", "vs plain", "GFLOP/s", "of best product", "peak MiB"]
    body, notes = [], []
    for row in rows:
        for name, r in row["results"].items():
            speedup = f"{r['speedup']:.2f}x" if "speedup" in r else "-"
            figures = [f"{r['words_per_sec']:,.0f}", f"{r['spread']:.0%}", speedup, f"{r['gflops']:,.0f}"]
            body.append([row["model"], name, *figures, f"{r['share_of_product']:.0%}", f"{r['peak_mib']:,.0f}"])
            if r.get("rnn_dtype", "torch.float32") != "torch.float32":
                notes.append(f"{row['model']}: {name}'s recurrent layer ran in {r['rnn_dtype']}")
        notes.append(
            f"{row['model']}: float32 products, GFLOP/s: "
            + "; ".join(f"{n} {v:,.0f}" for n, v in row["products"].items())
        )
        notes += [f"{row['model']}: {name} did not run: {why}" for name, why in row["failures"].items()]
    return "\n".join([format_table(header, body), *notes])


def _plot(rows: list[dict[str, Any]], names: list[str], path: Path) -> None:
    with plotting(path, (8, 4)) as axes:
        width = 0.85 / len(names)
        for index, name in enumerate(names):
            shares = [100 * row["results"].get(name, {}).get("share_of_product", np.nan) for row in rows]
            bars = axes.bar(np.arange(len(rows)) + (index - (len(names) - 1) / 2) * width, shares, width, label=name)
            axes.bar_label(bars, fmt="%.0f", fontsize="small")
        axes.set_xticks(range(len(rows)), [row["model"] for row in rows])
        axes.set(ylabel="% of the machine's best float32 product")
        axes.figure.legend(loc="outside upper center", ncols=len(names), fontsize="small", frameon=False)


def main(args: Namespace) -> None:
    device = hardware.find_device(args.device)
    hardware.set_tf32(True)
    known = [
        name
        for name in (*contenders.PLAIN, *BACKENDS, contenders.BARE)
        if name != "plain-captured" or device.type == "cuda"
    ]
    names = list(dict.fromkeys(args.contenders or known))
    if unknown := set(names) - set(known):
        raise UserError(f"unknown contender {', '.join(unknown)}; use {', '.join(known)}")
    for preset in args.models:
        contenders.settings_for([f"model={preset}", *args.set])
    if args.vocab_size < 3:
        raise UserError("--vocab-size must be 3 or more")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "text").mkdir()
        for split, tokens in (("train", 1_000_000 + args.vocab_size), ("valid", 100), ("test", 100)):
            synthetic.write_text(folder / "text" / f"{split}.txt", tokens, args.vocab_size - 2)
        rows = [
            _measure(preset, names, device, args, folder)
            for preset in tqdm(args.models, unit="model", leave=False, disable=None)
        ]
    if args.plot:
        _plot(rows, names, args.plot)
    timing.publish(
        timing.conditions(device, args.precision) | {"vocab_size": args.vocab_size, "rows": rows}, _text(rows), args
    )
