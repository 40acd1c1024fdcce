"""`import`: makes a model folder of a model from pytorch/examples' word_language_model."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from lm.cli import flags
from lm.data.config import DataConfig
from lm.data.corpus import load_corpus
from lm.data.tidying import INVISIBLE
from lm.data.vocabulary import UNK, UNK_ID
from lm.export import examples_words
from lm.export.examples import PLAIN_CELLS, SavedModel, is_confidently_wrong
from lm.runs import model_folder
from lm.system.errors import UserError
from lm.text.layout import NEWEST_RULES


def _path(text: str) -> Path:
    return Path(text).expanduser()


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=_path, metavar="FILE", help="a state dictionary, or the whole pickled model")
    words = parser.add_mutually_exclusive_group(required=True)
    words.add_argument(
        "--vocab", type=_path, metavar="FILE", help="its vocabulary, with one word a line in the order of the ids"
    )
    words.add_argument(
        "--data",
        type=_path,
        metavar="FOLDER",
        help="the folder that it was trained on, from which to rebuild its vocabulary",
    )
    parser.add_argument("--output", type=_path, metavar="FOLDER", required=True, help="the model folder to write")
    parser.add_argument(
        "--cell",
        choices=("lstm", "gru", *PLAIN_CELLS),
        help="the model's cell, which a plain RNN's state dictionary does not tell",
    )
    parser.add_argument("--eos", metavar="WORD", help="the word that ended each line, if it is not `<eos>` or `</s>`")
    flags.encoding(parser)
    flags.force(parser)


def run(args: Namespace) -> None:
    output = args.output.resolve()
    model_folder.check_replaceable(output)
    if model_folder.run_of(output) is not None:
        raise UserError(f"{args.output} belongs to a run, whose figures would not be this model's; give another folder")
    if any(output.glob("*")) and not args.force:
        raise UserError(f"{args.output} already holds a model; give another folder, or add --force")
    saved = SavedModel(args.file, args.cell)
    if args.data is None:
        words = examples_words.words_of_file(args.vocab, args.encoding)
    else:
        words = examples_words.words_of_corpus(args.data)
    if len(words) != saved.words:
        raise UserError(
            f"{args.data or args.vocab} has {len(words):,} words, and the model in {args.file} has {saved.words:,}; "
            "give the one that it was trained with"
        )
    spelled = examples_words.as_wordlm_reads(words)
    vocabulary, ids = examples_words.reordered(spelled, args.eos)

    # Its training read the text untidied, and counted each blank line. Only tidying gives some of these spellings.
    needs_tidying = any(INVISIBLE.search(word) and word != new for word, new in zip(words, spelled, strict=True))
    rules = NEWEST_RULES if needs_tidying or args.data is None else 1
    path = args.data and str(args.data.resolve())
    data = DataConfig(name="text", path=path, keep_blank_lines=True, min_count=1, as_written=True, rules=rules)
    token_hashes = {}
    if path:
        corpus = load_corpus(data, vocabulary)
        token_hashes = corpus.token_hashes
        if is_confidently_wrong(saved.network(ids, "cudnn"), corpus):  # That backend needs no compiler.
            raise UserError(
                f"the model does not predict {args.data / 'train.txt'}, so its words have other ids; "
                "give --data the files exactly as it was trained on them, or give --vocab"
            )
    model_folder.save(output, saved.network(ids), vocabulary, data, token_hashes)
    shape = saved.architecture
    print(f"Wrote {args.output}: {shape.num_layers} x {shape.cell} of {shape.hidden_size}", file=sys.stderr)
    if ids[UNK_ID] is None:
        print(f"It had no {UNK}, so it scores only text whose words it knows.", file=sys.stderr)
