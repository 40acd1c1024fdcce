"""`bench train`: whole training steps of `train.py`, beside plain trainers and the machine's peak rate."""

import statistics
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
from tqdm import tqdm

from lm.bench import contenders, synthetic, timing
from lm.bench.plain_transformer import is_transformer
from lm.bench.race import Figures, run_race
from lm.data.corpus import load_corpus
from lm.launch.settling import config_for
from lm.model import sizes
from lm.rnn import BACKENDS
from lm.runs.settings import key_of
from lm.system import hardware
from lm.system.errors import UserError
from lm.system.outputs import Output
from lm.text.printing import format_table
from lm.tracking.plotting import plotting


class _Row(TypedDict):
    """One model of the report."""

    model: str
    product_gflops: float
    products: dict[str, float]
    bfloat16_products: dict[str, float]  # empty unless the trainers use them
    results: dict[str, Figures]
    failures: dict[str, str]


def _summarise(turns: list[Figures], flops_per_word: float, best_gflops: float) -> Figures:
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
    names_text = not {"data", "data.path"}.isdisjoint(map(key_of, args.set))
    overrides = [
        f"model={preset}",
        *([] if names_text else ["data=text", f"data.path={folder / 'text'}"]),
        f"trainer.precision={args.precision}",
        *args.set,
    ]
    config = config_for(overrides)
    recipe = config.model
    vocab_size = len(load_corpus(config.data).vocabulary) if names_text else args.vocab_size
    dtypes = [torch.float32]
    if args.precision == "bf16-mixed" and hardware.has_bfloat16(device.type):
        dtypes.append(torch.bfloat16)
    race = run_race(names, overrides, device, dtypes, args.seconds, Path(tempfile.mkdtemp(dir=folder)))
    best_gflops = max(race.product_gflops[torch.float32].values())
    bfloat16_products = race.product_gflops.get(torch.bfloat16, {})
    results = {}
    for name, turns in race.turns.items():
        has_full_softmax = name in contenders.PLAIN and not is_transformer(recipe)
        words = vocab_size if has_full_softmax else recipe.output_words(vocab_size)
        results[name] = _summarise(turns, sizes.training_flops(sizes.outline(recipe, vocab_size), words), best_gflops)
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


def _table_line(model: str, name: str, result: Figures) -> list[str]:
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
                f"{model}: {name} reached {result['share_of_bfloat16_product']:.0%} of the best bfloat16 matmul"
            )
    for dtype, rates in (("float32", row["products"]), ("bfloat16", row["bfloat16_products"])):
        if rates:
            listed = "; ".join(f"{name} {gflops:,.0f}" for name, gflops in rates.items())
            notes.append(f"{model}: {dtype} matmuls, GFLOP/s: {listed}")
    for name, why in row["failures"].items():
        notes.append(f"{model}: {name} did not run: {why}")
    return notes


def _text(rows: list[_Row]) -> str:
    header = ["model", "trainer", "words/s", "spread", "vs plain", "GFLOP/s", "of best matmul", "peak MiB"]
    body = []
    notes = []
    for row in rows:
        body += [_table_line(row["model"], name, result) for name, result in row["results"].items()]
        notes += _notes(row)
    return "\n".join([format_table(header, body), *notes])


def _plot(rows: list[_Row], names: list[str], output: Output) -> None:
    with plotting(output, (8, 4)) as (axes,):
        width = 0.85 / len(names)
        for index, name in enumerate(names):
            shares = [100 * row["results"].get(name, {}).get("share_of_product", np.nan) for row in rows]
            offset = (index - (len(names) - 1) / 2) * width
            bars = axes.bar(np.arange(len(rows)) + offset, shares, width, label=name)
            axes.bar_label(bars, fmt="%.0f", fontsize="small")
        axes.set_xticks(range(len(rows)), [row["model"] for row in rows])
        axes.set(ylabel="% of the machine's best float32 matmul")
        axes.figure.legend(loc="outside upper center", ncols=len(names), fontsize="small", frameon=False)


def _chosen_contenders(asked: list[str] | None, device: torch.device) -> list[str]:
    known = [*contenders.PLAIN, *BACKENDS, contenders.BARE]
    if device.type != "cuda":
        known.remove("plain-captured")
    names = list(dict.fromkeys(asked or known))
    known.append(contenders.LINES)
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
    files = timing.Files.of(args, "bench train")
    device = hardware.find_device(args.device)
    hardware.set_tf32(True)
    names = _chosen_contenders(args.contenders, device)
    for preset in args.models:
        config_for([f"model={preset}", *args.set])  # refuses a bad setting before any timing
    if args.vocab_size < 3:
        raise UserError("--vocab-size must be 3 or more")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _write_corpus(folder / "text", args.vocab_size)
        presets = tqdm(args.models, unit="model", leave=False, disable=None)
        rows = [_measure(preset, names, device, args, folder) for preset in presets]
    if files.plot:
        _plot(rows, names, files.plot)
    report = timing.conditions(device, args.precision) | {"vocab_size": args.vocab_size, "rows": rows}
    timing.publish(report, _text(rows), args, files.report)
