"""Finds the words of a model from pytorch/examples, which saves none, and puts them in wordlm's order."""

from pathlib import Path
from typing import NamedTuple

from lm.data.config import SPLITS
from lm.data.tidying import Tidier
from lm.data.vocabulary import EOS, UNK, Vocabulary
from lm.system.errors import UserError
from lm.text.misreading import FLAGS
from lm.text.reading import clean, unchanged_text

_OTHER_NAMES = {EOS: ("</s>", "<EOS>"), UNK: ("<UNK>",)}


class Reordered(NamedTuple):
    vocabulary: Vocabulary
    ids: list[int | None]  # the file's id of each of its words; None for an <unk> that the file lacks


def words_of_file(path: Path, encoding: str) -> list[str]:
    """Reads a vocabulary that has one word a line, in the order of the ids."""
    lines = [line.split() for line in unchanged_text(path, encoding, FLAGS.encoding).removeprefix("\ufeff").split("\n")]
    while lines and not lines[-1]:
        lines.pop()
    first_lines: dict[str, int] = {}
    for number, words in enumerate(lines, start=1):
        if len(words) != 1:
            raise UserError(
                f"{path}, line {number}, has {len(words)} words; give one on each line, in the order of ids"
            )
        if first_lines.setdefault(words[0], number) != number:
            raise UserError(f"{path} has {words[0]} on lines {first_lines[words[0]]} and {number}; give each word once")
    return list(first_lines)


def words_of_corpus(folder: Path) -> list[str]:
    """Numbers the words by their first appearance, as training did. So the files are read as it read them."""
    words: dict[str, None] = {}
    for path in (folder / f"{split}.txt" for split in SPLITS):
        if not path.is_file():
            raise UserError(f"{path} is missing; give --data the folder with train.txt, valid.txt and test.txt")
        try:
            with path.open(encoding="utf-8") as lines:
                for line in lines:
                    words |= dict.fromkeys([*line.split(), EOS])
        except UnicodeDecodeError:
            raise UserError(
                f"{path} is not UTF-8, so training cannot have read it; give the files that it read"
            ) from None
    return list(words)


def as_wordlm_reads(words: list[str]) -> list[str]:
    """Normalises each word as wordlm does when it reads text: it composes accents and drops invisible characters.

    If several words become equal, the first gets the normalised spelling. The others get spellings that no text yields.
    """
    tidier = Tidier(marks=False, italics=False)
    spelled = list(words)
    places = {word: place for place, word in enumerate(words)}
    taken = set()
    for place, word in enumerate(words):
        tidied = tidier.line(clean(word))
        if tidied.split() == [tidied] and tidied not in taken:
            taken.add(tidied)
            spelled[places.get(tidied, place)] = word
            spelled[place] = tidied
    return spelled


def reordered(words: list[str], end_word: str | None) -> Reordered:
    """Moves <eos> and <unk> to the front. `end_word` is the word that ended each line, if the user has named one."""
    ids = {word: index for index, word in enumerate(words)}
    if end_word not in (None, EOS) and (end_word not in ids or EOS in ids):
        problem = f"has {EOS}" if EOS in ids else f"lacks {end_word}"
        raise UserError(f"the vocabulary {problem}; drop --eos, or give it the word that ended each line")
    end_word = end_word or _first_known(EOS, ids)
    if end_word is None or end_word not in ids:
        raise UserError(
            f"the vocabulary has no {EOS}, with which a line starts and ends; name its like with --eos WORD"
        )
    end_id = ids.pop(end_word)
    unknown_id = ids.pop(_first_known(UNK, ids) or "", None)
    return Reordered(Vocabulary([EOS, UNK, *ids]), [end_id, unknown_id, *ids.values()])


def _first_known(word: str, ids: dict[str, int]) -> str | None:
    return next((name for name in (word, *_OTHER_NAMES[word]) if name in ids), None)
