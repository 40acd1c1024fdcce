"""`generate`: samples text from a model."""

from argparse import ArgumentParser, Namespace

from lm.cli import flags
from lm.cli.opening import open_model
from lm.inference.generate import Sampling


def add_arguments(parser: ArgumentParser) -> None:
    flags.model_and_backend(parser)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="the text to continue")
    parser.add_argument(
        "--words", type=int, default=50, metavar="N", help="how many words to sample; default: %(default)s"
    )
    parser.add_argument(
        "--temperature",
        type=float,
        default=1.0,
        metavar="T",
        help="lower is more predictable, and 0 takes the likeliest word; default: 1",
    )
    parser.add_argument("--top-k", type=int, metavar="K", help="sample only from the K likeliest words")
    parser.add_argument(
        "--top-p",
        type=float,
        default=1.0,
        metavar="P",
        help="sample only from the likeliest words whose probabilities sum to P",
    )
    parser.add_argument("--seed", type=int, metavar="N", help="make the sample repeatable")
    parser.add_argument("--no-unk", action="store_true", help="never sample `<unk>`")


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
