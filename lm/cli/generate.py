"""`generate`: samples text from a model."""

from argparse import ArgumentParser, Namespace

from lm.cli import flags
from lm.cli.opening import open_model
from lm.inference.generate import Sampling


def add_arguments(parser: ArgumentParser) -> None:
    flags.model_and_backend(parser)
    parser.add_argument("--prompt", default="")
    parser.add_argument("--words", type=int, default=50)
    parser.add_argument("--temperature", type=float, default=1.0, help="0 takes the likeliest word")
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--no-unk", action="store_true", help="never draw <unk>")


def run(args: Namespace) -> None:
    sampling = Sampling(args.temperature, args.top_k, args.top_p, args.seed, args.no_unk)
    trained = open_model(args)
    pieces = trained.continuation_text(args.prompt, args.words, sampling)
    last = " ".join(args.prompt.split())
    if last and args.prompt.endswith(" ") and trained.tokenizer.has_characters:  # the model has read that space
        last += " "
    print(last, end="", flush=True)
    for piece in filter(None, pieces):
        print(piece, end="", flush=True)
        last = piece
    if last != "\n":
        print()
