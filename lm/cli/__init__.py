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
    "train": "the same as train.py",
    "evaluate": "perplexity of a split or a text, as one stream",
    "score": "log-probability of each line: text, logprob, tokens, oov",
    "pairs": "how often the good sentence of a minimal pair is the likelier",
    "generate": "sample text",
    "export": "write an ONNX model, or a folder for Hugging Face's transformers",
    "import": "make a model folder of a model from pytorch/examples",
    "compare": "the runs under some folders, best first",
    "board": "serve their curves in TensorBoard",
    "bench": "timings beside stock PyTorch",
    "selfcheck": "each backend's error against float64",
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
    parser = Parser(prog="wordlm", description="Small word-level language models.")
    parser.add_argument("--version", action="version", version=f"wordlm {package.VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return str(parser.parse_args(first_word).command)


def _with_backend_flags(message: str) -> str:
    """Rewrites advice such as `use backend=cudnn` for the commands, which take a flag."""
    return re.sub(r"\b(use|or) backend=(\w+)", r"\1 --backend \2", message)
