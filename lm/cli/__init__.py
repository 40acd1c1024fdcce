"""The commands of `python -m lm` and `wordlm`.

A command is a file here with `add_arguments(parser)` and `run(args)`, and a line in COMMANDS.
Only the chosen command is imported.
"""

import importlib
import io
import os
import re
import sys
from collections.abc import Sequence

from lm.cli.parsing import Parser
from lm.system import package, startup
from lm.system.errors import one_line_errors

COMMANDS = {
    "train": "train a model, as train.py does",
    "evaluate": "print a model's perplexity on a split or a text",
    "score": "print the log-probability of each line, or the surprisal of each word",
    "pairs": "count how often a model prefers the grammatical sentence of a pair",
    "generate": "sample text from a model",
    "export": "write a model for ONNX, or for Hugging Face's transformers",
    "import": "convert a model that pytorch/examples has trained",
    "compare": "rank runs in a table, a plot or a report",
    "board": "show the curves of runs in TensorBoard",
    "bench": "time wordlm beside stock PyTorch",
    "selfcheck": "check each backend's accuracy on this machine",
}


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    name = _chosen_command(words[:1])
    if name != "bench":  # its baselines must run as stock PyTorch does
        os.environ.update(startup.before_torch())
    startup.skip_last_collection()
    with one_line_errors(), startup.without_full_collections():
        command = importlib.import_module(f"lm.cli.{name}")
    if name == "train":  # Hydra reads its words
        command.main(words[1:])
        return
    parser = Parser(prog=f"wordlm {name}", description=COMMANDS[name])
    command.add_arguments(parser)
    args = parser.parse_with_files_last(words[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    with one_line_errors(_with_backend_flags if hasattr(args, "backend") else str):
        command.run(args)


def _chosen_command(first_word: list[str]) -> str:
    parser = Parser(prog="wordlm", description="Train and use small word-level language models.")
    parser.add_argument("--version", action="version", version=f"wordlm {package.VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return str(parser.parse_args(first_word).command)


def _with_backend_flags(message: str) -> str:
    """Rewrites advice such as `use backend=cudnn` for the commands, which take a flag."""
    return re.sub(r"\b(use|or) backend=(\w+)", r"\1 --backend \2", message)
