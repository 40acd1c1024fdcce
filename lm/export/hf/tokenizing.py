"""Expresses a model's tokenizer in Hugging Face's `tokenizers`, with the same ids.

It puts <eos> before a text, and reads a line break as <eos>. Its regular expressions are Oniguruma's.
"""

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from lm.data import tidying
from lm.data.config import DataConfig
from lm.data.splitters.characters import SPACE
from lm.data.tokenizer import special_capitals
from lm.data.vocabulary import EOS, EOS_ID, UNK, UNK_ID, Vocabulary
from lm.system.errors import UserError
from lm.text import scripts

_EXPRESSIBLE = ("whitespace", "words", "characters", "sentencepiece", "basic_english")
_RESERVED = f"{EOS}|{UNK}"
# Oniguruma knows the scripts, but not their kinds of line breaking.
_UNSPACED = scripts.UNSPACED.pattern.replace(r"\p{Line_Break=Complex_Context}", r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}")
_SPACE_MARK = "\u2581"


def _replace(pattern: str, replacement: str) -> normalizers.Normalizer:
    return normalizers.Replace(Regex(pattern), replacement)


def _isolate(pattern: str) -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def fast_tokenizer(data: DataConfig, vocabulary: Vocabulary, tidier: tidying.Tidier) -> Tokenizer:
    if data.tokenizer not in _EXPRESSIBLE:
        raise UserError(
            f"data.tokenizer={data.tokenizer} cannot be expressed in a tokenizer.json; "
            f"train with one of {', '.join(_EXPRESSIBLE)}, or export with --onnx"
        )
    cleaning = _cleaning(data, tidier)
    if vocabulary.tokenizer_model is not None:
        tokenizer = _of_pieces(ModelProto.FromString(vocabulary.tokenizer_model), vocabulary, cleaning)
    elif data.tokenizer == "characters":
        tokenizer = _of_characters(vocabulary, cleaning)
    else:
        tokenizer = _of_words(data.tokenizer, vocabulary, cleaning)
    # Pieces are cut at these two before anything else. For the others, the spaces around <unk> are still needed.
    unknown = AddedToken(UNK, special=True, normalized=not data.has_pieces)
    tokenizer.add_special_tokens([AddedToken(EOS, special=True, normalized=False), unknown])
    tokenizer.add_special_tokens([AddedToken(padding_of(vocabulary), special=True, normalized=False)])
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{EOS} $A", pair=f"{EOS} $A {EOS} $B", special_tokens=[(EOS, EOS_ID)]
    )
    return tokenizer


def padding_of(vocabulary: Vocabulary) -> str:
    """Returns a name for the padding token. The name is not in the vocabulary, so the token gets the next free id."""
    name = "<|padding|>"
    while name in vocabulary.ids:
        name = f"<{name}>"
    return name


def word_start_of(data: DataConfig) -> str | None:
    """Returns the prefix of a token that follows a space, or None if a space is a token of its own."""
    return {"characters": None, "sentencepiece": _SPACE_MARK}.get(data.tokenizer, "")


def _cleaning(data: DataConfig, tidier: tidying.Tidier) -> list[normalizers.Normalizer]:
    """Returns the steps that tidy a text, and leave single spaces, with <eos> and no space for each line break."""
    steps = [normalizers.NFC(), _replace(r"^\ufeff|\x1a", "")]
    steps.append(_replace(rf"(?<={_UNSPACED})\u200b", " "))
    steps.append(_replace(tidying.INVISIBLE.pattern, ""))
    if tidier.marks:
        steps.append(_replace(r"(?i)<[bs]os>|<s>|</s>(?=[^\S\n]*$)", " "))
        steps.append(_replace(r"(?i)</s>", "\n"))
    if tidier.italics:
        steps.append(_replace(tidying.ITALICS.pattern, ""))
    if data.lowercase or data.tokenizer == "basic_english":
        steps += [normalizers.Replace(capital, small) for capital, small in special_capitals(data).items()]
        steps += [_replace(r"(?<=\p{Cased})\u03a3(?!\p{Cased})", "\u03c2"), normalizers.Lowercase()]  # a final sigma
    keeps_blank_lines = data.keep_blank_lines and not data.is_prose
    steps.append(_replace(r"(?:[^\S\n]|[\x1c-\x1f])+", " "))
    steps.append(_replace(r" ?\n ?" if keeps_blank_lines else r" ?\n\s*", "\n"))
    return [*steps, _replace(r"\A | \z", "")]


def _of_words(name: str, vocabulary: Vocabulary, cleaning: list[normalizers.Normalizer]) -> Tokenizer:
    tokenizer = Tokenizer(models.WordLevel(vocabulary.ids, UNK))
    steps = [*cleaning, normalizers.Replace("\n", f" {EOS} ")]
    splits: list[pre_tokenizers.PreTokenizer] = [pre_tokenizers.WhitespaceSplit()]
    if name == "words":
        steps += [normalizers.Replace(curly, straight) for curly, straight in scripts.STRAIGHT_QUOTES.items()]
        splits.append(_isolate(rf"(?y{{w}}){_RESERVED}|\X"))  # Unicode's word boundaries
    elif name == "basic_english":
        steps += [normalizers.Replace('"', ""), _replace("<br />|[;:]", " ")]
        splits.append(_isolate(r"['.,()!?]"))
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    return tokenizer


def _of_characters(vocabulary: Vocabulary, cleaning: list[normalizers.Normalizer]) -> Tokenizer:
    ids = {" " if token == SPACE else token: index for token, index in vocabulary.ids.items()}
    tokenizer = Tokenizer(models.WordLevel(ids, UNK))
    tokenizer.normalizer = normalizers.Sequence([*cleaning, normalizers.Replace("\n", EOS)])
    tokenizer.pre_tokenizer = _isolate(f"{_RESERVED}|.")
    tokenizer.decoder = decoders.Fuse()
    return tokenizer


def _of_pieces(model: ModelProto, vocabulary: Vocabulary, cleaning: list[normalizers.Normalizer]) -> Tokenizer:
    scores = {piece.piece: piece.score for piece in model.pieces}
    has_bytes = model.trainer_spec.byte_fallback
    if model.trainer_spec.model_type == TrainerSpec.BPE:
        merges = _merges(vocabulary, scores)
        # No merges lead to <eos>, so a whole piece is looked up first.
        pieces = models.BPE(
            vocabulary.ids, merges, unk_token=UNK, fuse_unk=True, byte_fallback=has_bytes, ignore_merges=True
        )
        tokenizer = Tokenizer(pieces)
    else:
        tokenizer = Tokenizer(
            models.Unigram([(word, scores.get(word, 0.0)) for word in vocabulary.words], UNK_ID, has_bytes)
        )

    steps = [*cleaning, normalizers.Replace("\n", f"{EOS} ")]
    if model.normalizer_spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(model.normalizer_spec.precompiled_charsmap))
    steps += [_replace(r" +", " "), _replace(rf" (?=\z|{EOS})", "")]
    if model.normalizer_spec.add_dummy_prefix:
        steps += [normalizers.Prepend(" "), _replace(rf"\A (?={EOS})", "")]
    else:
        steps.append(normalizers.Replace(f"{EOS} ", EOS))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE_MARK)])
    tokenizer.pre_tokenizer = _isolate(EOS)
    spaces = decoders.Replace(_SPACE_MARK, " ")
    tokenizer.decoder = decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    return tokenizer


def _merges(vocabulary: Vocabulary, scores: dict[str, float]) -> list[tuple[str, str]]:
    """Returns every way to join two pieces into a third. SentencePiece makes the one with the highest score first."""
    pieces = sorted(vocabulary.words[2:], key=lambda piece: -scores.get(piece, 0.0))
    halves = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    return [(left, right) for left, right in halves if left in vocabulary.ids and right in vocabulary.ids]
