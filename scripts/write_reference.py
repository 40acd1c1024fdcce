"""Writes the reference pages that are taken from the code: the commands' flags and the Python API."""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from lm import cli
from lm.cli.train import parser_of_flags
from lm.system import atomic

REFERENCE = Path(__file__).parents[1] / "docs/reference"

COMMANDS_INTRODUCTION = """# Commands

Run each as `python -m lm COMMAND`, or as `wordlm COMMAND`. `--help` prints the same flags.
"""

API_INTRODUCTION = """# Python API

The names on this page are public. So are the settings, the commands' flags, the logged tags, the cells in
`lm.rnn.cells`, and the classes in `lm.callbacks` that `conf/callbacks/` names.
A change to one comes with its upgrade step in [the changelog](../../CHANGELOG.md). Everything else is internal.

Scoring imports neither Lightning nor Hydra. [The layers](layers.md) describes the options of `lm.rnn`.
"""

# Each public name, with those of its members that are public too.
PUBLIC = {
    "lm.fit": "",
    "lm.compose": "",
    "lm.compare": "",
    "lm.load": "",
    "lm.UserError": "",
    "lm.training.Config": "",
    "lm.training.LanguageModelModule": (
        "training_step log_probabilities save_model load_from_checkpoint log_scalars recipe progress seconds "
        "is_within_step log_due recent recent_losses train_ppl valid_ppl figures results"
    ),
    "lm.training.TextDataModule": "",
    "lm.rnn.LSTM": "",
    "lm.rnn.GRU": "",
    "lm.rnn.LSTMCell": "",
    "lm.rnn.Recurrent": "",
    "lm.rnn.define_cell": "",
    "lm.rnn.matrix_scan": "",
    "lm.rnn.BackendError": "",
    "lm.rnn.CellError": "",
    "lm.kernels.buffers.release": "",
}
# The classes whose instances a user gets, and never builds.
RETURNED = {
    "lm.inference.trained.TrainedModel": (
        "score perplexity evaluate next_word_probabilities generate hidden_states ids start step export_onnx export_hf"
    ),
    "lm.inference.score.LineScore": "words",
    "lm.inference.score.WordScore": "",
    "lm.inference.evaluate.Evaluation": "",
}


def commands_page() -> str:
    """Returns the text of commands.md."""
    parts = [COMMANDS_INTRODUCTION]
    for name, summary in cli.COMMANDS.items():
        if name == "train":
            parser = parser_of_flags()
        else:
            parser = argparse.ArgumentParser(add_help=False)
            importlib.import_module(f"lm.cli.{name}").add_arguments(parser)
        parts += _sections_of_command(name, summary, parser)
    return "\n".join(parts)


def _sections_of_command(name: str, summary: str, parser: argparse.ArgumentParser) -> Iterator[str]:
    level = "#" * (1 + len(name.split()))
    yield f"{level} {name}\n\n{summary[0].upper()}{summary[1:]}.\n"
    rows = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for kind, subparser in action.choices.items():
                yield from _sections_of_command(f"{name} {kind}", subparser.description, subparser)
        elif not isinstance(action, argparse._HelpAction):
            assert action.help, f"{name} {action.dest} needs a help text"
            rows.append(f"| {_usage_of(action)} | {action.help % vars(action)} |\n")
    if rows:
        yield "| Argument | Meaning |\n|---|---|\n" + "".join(rows)


def _usage_of(action: argparse.Action) -> str:
    """Returns how an argument is written, such as `--words N`."""
    flags = " or ".join(f"`{flag}`" for flag in action.option_strings)
    if action.nargs == 0:
        return flags
    if action.choices:
        how_many = {"+": "one or more of", "?": "nothing, or one of"}.get(str(action.nargs), "one of")
        return f"{flags} with {how_many} " + ", ".join(f"`{choice}`" for choice in action.choices)
    value = " ".join(action.metavar) if isinstance(action.metavar, tuple) else action.metavar or action.dest.upper()
    if action.nargs in ("*", "+"):
        value += " ..."
    return " or ".join(f"`{flag} {value}`" for flag in action.option_strings) or f"`{value}`"


def api_page() -> str:
    """Returns the text of api.md."""
    parts = [API_INTRODUCTION]
    for path, members in (PUBLIC | RETURNED).items():
        thing = pkgutil.resolve_name(path)
        name = path if path in PUBLIC else thing.__name__
        parts.append(f"## `{name}`\n")
        is_called = path in PUBLIC and not (inspect.isclass(thing) and _is_only_received(thing))
        if is_called:
            parts.append(f"`{name}{_signature_of(thing)}`\n")
        parts.append(f"{_description_of(thing)}\n")
        if path in RETURNED and path != "lm.inference.trained.TrainedModel":
            fields = [f"`{field}`" for field in thing.__annotations__ if not field.startswith("_")]
            parts.append(f"Its fields are {', '.join(fields)}.\n")
        if members:
            rows = "".join(_row_of_member(thing, member) for member in members.split())
            parts.append("| Member | Meaning |\n|---|---|\n" + rows)
    return "\n".join(parts)


def _is_only_received(kind: type) -> bool:
    return issubclass(kind, Exception) or dataclasses.is_dataclass(kind)


def _row_of_member(kind: type, name: str) -> str:
    member = getattr(kind, name)
    signature = "" if isinstance(member, property | cached_property) else _signature_of(member)
    return f"| `{name}{signature}` | {' '.join(_description_of(member).split())} |\n"


def _signature_of(function: Any) -> str:
    """Returns the parameters and their defaults, without `self` and the annotations."""
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(plain)).replace("'", '"')


def _description_of(thing: Any) -> str:
    assert thing.__doc__, f"{thing} needs a docstring"
    return re.sub(r"(?<=\S)\n(?=\S)", " ", inspect.cleandoc(thing.__doc__))


if __name__ == "__main__":
    atomic.write_text(REFERENCE / "commands.md", commands_page())
    atomic.write_text(REFERENCE / "api.md", api_page())
