"""`data.tokenizer=sentencepiece`: pieces of words, from a model that is trained here or given as a file."""

import codecs
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from lm.data.splitters.base import RESERVED_WORDS, Span, Splitter
from lm.data.vocabulary import EOS, EOS_ID, TOKENIZER_FILE, UNK, UNK_ID, Vocabulary
from lm.system.errors import UserError

_DEFAULT_SIZE = 8000
_SMALLEST_SIZE = 300
_RESERVED_PIECES = 258  # <eos>, <unk> and the bytes
_SAMPLE_CHARACTERS = 10_000_000
_STRETCH = re.compile(r".{1,1000}(?= |$)|.{1,1000}")  # the trainer skips a sentence of over 4,192 bytes
_SPACE_MARK = "\u2581"
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class PieceSplitter(Splitter):
    def __init__(self, model: bytes) -> None:
        self.processor = SentencePieceProcessor(model_proto=model)

    def split(self, line: str) -> list[str]:
        tokens: list[str] = []
        for part in RESERVED_WORDS.split(line):
            tokens += [part] if part in (EOS, UNK) else self.processor.encode(" ".join(part.split()), out_type=str)
        return tokens

    def spans(self, line: str) -> list[Span]:
        """Returns each piece's span in `line`. It is empty for a lone space, and for a character's first bytes."""
        spans = []
        start = 0
        for part in RESERVED_WORDS.split(line):
            own = [(0, len(part))] if part in (EOS, UNK) else self._spans(part)
            spans += [(start + first, start + last) for first, last in own]
            start += len(part)
        return spans

    def _spans(self, text: str) -> list[Span]:
        words = list(re.finditer(r"\S+", text))
        places = [place for word in words for place in range(word.start(), word.end() + 1)]  # in the encoded text
        encoded = " ".join(word[0] for word in words)
        spans = []
        for start, end in self.processor.encode(encoded, return_type="offset_mapping")["offsets"]:
            if encoded[start:end].startswith(" "):
                start += 1
            spans.append((places[start], places[end]))
        return spans

    def join(self, tokens: Iterable[str]) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")  # sampled bytes need not make a character
        starts_line = True
        for token in tokens:
            if byte := _BYTE_PIECE.fullmatch(token):
                text = decoder.decode(bytes.fromhex(byte[1]))
            else:
                decoder.reset()
                text = {EOS: "\n", UNK: f" {UNK}"}.get(token, token.replace(_SPACE_MARK, " "))
            if starts_line:
                text = text.lstrip(" ")
            if text:
                starts_line = text == "\n"
            yield text


def starts_word(piece: str) -> bool:
    return piece.startswith(_SPACE_MARK) or piece in (EOS, UNK)


def vocabulary_of(model: bytes) -> Vocabulary:
    """Returns a model's pieces as a vocabulary in the model's order, but with <eos> and <unk> first."""
    processor = PieceSplitter(model).processor
    numbers = [n for n in range(processor.get_piece_size()) if n not in (processor.eos_id(), processor.unk_id())]
    pieces = [piece for piece in processor.id_to_piece(numbers) if piece.split() == [piece]]
    return Vocabulary(list(dict.fromkeys([EOS, UNK, *pieces])), {TOKENIZER_FILE: model})


def without_origins(model: bytes) -> bytes:
    """Returns the same tokenizer without the paths and sample sentences that SentencePiece's trainer notes in it."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    parsed = ModelProto.FromString(model)
    before = parsed.ByteSize()
    parsed.DiscardUnknownFields()  # the samples, which only older versions know
    for name in ("input", "model_prefix", "seed_sentencepieces_file"):
        parsed.trainer_spec.ClearField(name)
    for name in ("normalizer_spec", "denormalizer_spec"):
        if parsed.HasField(name):
            getattr(parsed, name).ClearField("normalization_rule_tsv")
    return model if parsed.ByteSize() == before else bytes(parsed.SerializeToString())


def read_model(path: Path) -> bytes:
    cure = "give the .model file that SentencePiece wrote"
    if not path.is_file():
        raise UserError(f"data.tokenizer_model={path} is not a file; {cure}")
    model = path.read_bytes()
    try:
        SentencePieceProcessor().load_from_serialized_proto(model)
    except (RuntimeError, ValueError) as error:
        raise UserError(f"data.tokenizer_model={path} is not a SentencePiece model; {cure}") from error
    return model


def train_model(text: Iterable[str], size: int | None, least_count: int = 1) -> bytes:
    """Trains a unigram model of at most `size` pieces, which changes no character and spells rare ones in bytes."""
    size = size or _DEFAULT_SIZE
    if size < _SMALLEST_SIZE:
        raise UserError(f"sentencepiece needs 256 pieces for bytes alone; use data.max_vocab={_SMALLEST_SIZE} or more")
    sentences = _without_rare_characters(_sample(text), (size - _RESERVED_PIECES) * 3 // 4, least_count)
    if not any(sentence.strip() for sentence in sentences):
        raise UserError("the training text has no words for sentencepiece to learn from; add text")
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        vocab_size=size,
        hard_vocab_limit=False,
        byte_fallback=True,
        character_coverage=1.0,
        normalization_rule_name="identity",
        eos_id=EOS_ID,
        eos_piece=EOS,
        unk_id=UNK_ID,
        bos_id=-1,
        num_threads=1,  # the pieces depend on the order of sums
        minloglevel=2,
    )
    return model.getvalue()


def _sample(text: Iterable[str]) -> list[str]:
    """Returns a sample of sentences from across the text, in bounded memory."""
    lines = (" ".join(line.split()) for piece in text for line in RESERVED_WORDS.sub("\n", piece).split("\n"))
    sentences = (stretch for line in lines for stretch in _STRETCH.findall(line))
    kept: list[str] = []
    characters = 0
    stride = 1
    for number, sentence in enumerate(sentences):
        if number % stride:
            continue
        kept.append(sentence)
        characters += len(sentence)
        if characters > _SAMPLE_CHARACTERS:
            kept = kept[::2]
            characters = sum(map(len, kept))
            stride *= 2
    return kept


def _without_rare_characters(sentences: list[str], most: int, least_count: int) -> list[str]:
    """Replaces rare characters with spaces, because each character that the trainer sees takes up a piece."""
    ranked = enumerate(Counter("".join(sentences)).most_common())
    to_spaces = {ord(character): " " for rank, (character, count) in ranked if rank >= most or count < least_count}
    return [sentence.translate(to_spaces) for sentence in sentences]
