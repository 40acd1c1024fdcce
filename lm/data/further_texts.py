"""Reads a run's extra validation texts, such as those of `data.also`, and encodes them with the run's vocabulary."""

import hashlib
import itertools
from pathlib import Path

import numpy as np

from lm.data import tasks
from lm.data.answers import Text, text_of
from lm.data.config import LONGER, DataConfig
from lm.data.measure import TextMeter
from lm.data.sources import files_at
from lm.data.tokenizer import Tokenizer
from lm.data.vocabulary import Vocabulary
from lm.system.errors import UserError
from lm.text import misreading
from lm.text.files import TextFile


def further_texts(config: DataConfig, vocabulary: Vocabulary) -> dict[str, Text]:
    """Returns each text by its name. A file is read as `evaluate --text` reads it."""
    sources = {name: files_at(Path(path), f"data.also.{name}", config) for name, path in config.also.items()}
    own = {LONGER: [tasks.texts_of(config)[LONGER]]} if config.is_task else {}
    layout = config.layout_to_score(config.is_prose, config.column, config.keyed)
    texts = {}
    for name, files in {**own, **sources}.items():
        tokenizer = Tokenizer(config, vocabulary.tokenizer_model)
        readers = (TextFile(file, config.encoding, misreading.KEYS, config.as_written) for file in files)
        pieces = itertools.chain.from_iterable(tokenizer.tidier.pieces(file.text(layout)) for file in readers)
        ids = np.concatenate([np.zeros(0, np.int32), *TextMeter(tokenizer, vocabulary).encode(pieces)])
        place = config.also.get(name, name)
        if not ids.any():
            raise UserError(f"{place} is empty; give data.also.{name} a file with some words in it")
        texts[name] = text_of(ids, config.answer_mark, place)
    return texts


def hash_of(text: Text) -> str:
    digest = hashlib.sha256(np.ascontiguousarray(text.ids).data)
    if text.answers is not None:
        digest.update(text.answers.tobytes())
    return digest.hexdigest()
