"""The weights that a run starts from."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from lm.data.batches import sample_window
from lm.data.corpus import Corpus
from lm.data.vocabulary import UNK_ID
from lm.model import LanguageModel
from lm.model.checks import Conditions, check_own_parts
from lm.model.heads.softmax import Softmax
from lm.runs import model_folder
from lm.system.errors import UserError
from lm.training.config import Config, Recipe

_NEVER_LEARNT = 100  # <unk> counts as unlearnt if the model underestimates its frequency by this factor.


def check_parts(config: Config, corpus: Corpus, device: torch.device) -> None:
    """Tries the user's own layers and head as this run would call them."""
    sizes = (len(corpus.vocabulary), config.model.bptt)
    check_own_parts(config.model, Conditions(*sizes, config.backend, device, config.trainer.autocast_type))


def seeded_model(config: Config, corpus: Corpus) -> LanguageModel:
    """Seeds torch's generators, and draws the weights from them."""
    torch.manual_seed(config.generator_seed)
    return initial_model(config.model, corpus.counts, config.backend)


def first_model(config: Config, corpus: Corpus) -> LanguageModel:
    """Returns the seeded model, with the weights of `init_from` if that is given."""
    model = seeded_model(config, corpus)
    if config.init_from is not None:
        folder = model_folder.locate(config.init_from)
        description = model_folder.describe(folder)
        old_size = len(model_folder.load_vocabulary(folder, description))
        old = model_folder.load_model(folder, description, old_size, "unrolled")
        _wake_unknown_word(old, corpus)
        _take_weights(model, old, corpus.counts)
    return model


@torch.no_grad()
def _wake_unknown_word(old: LanguageModel, corpus: Corpus) -> None:
    """Raises the bias of <unk> to match its frequency in the new text, if the old model never learnt to predict it."""
    bias = words_bias(old.head, old.vocab_size)
    unknown = corpus.counts[UNK_ID] + corpus.counts[old.vocab_size :].sum()
    if bias is None or not unknown:
        return
    share = unknown / (corpus.counts.sum() + 1)
    inputs = sample_window(corpus.ids["train"]).inputs
    predictions = old.predictions(old(inputs.where(inputs < old.vocab_size, UNK_ID)))
    log_probabilities = torch.cat([each[..., UNK_ID].clone() for each in predictions])
    if log_probabilities.exp().mean() < share / _NEVER_LEARNT:
        bias[UNK_ID] += math.log(share) - log_probabilities.mean()


@torch.no_grad()
def _take_weights(model: LanguageModel, old: LanguageModel, counts: np.ndarray) -> None:
    """Copies the old model's weights. New words become copies of <unk>, which that model read them as."""
    ids = torch.arange(model.vocab_size)
    ids[old.vocab_size :] = UNK_ID
    weights = old.state_dict()
    for name, new in model.state_dict().items():
        for axis, sizes in enumerate(zip(weights[name].shape, new.shape, strict=True)):
            if sizes == (old.vocab_size, model.vocab_size):
                weights[name] = weights[name].index_select(axis, ids)
        if weights[name].shape != new.shape:
            raise UserError(f"{name} has no row for each word, so the vocabulary cannot grow; drop data.grow_vocab")
    model.load_state_dict(weights)
    if (bias := words_bias(model.head, model.vocab_size)) is not None:  # each is made as much rarer as its word
        added = counts[old.vocab_size :]
        shares = np.maximum(added, 1) / max(added.sum() + counts[UNK_ID], 1)
        bias[old.vocab_size :] += torch.from_numpy(np.log(shares)).float()


def words_bias(head: nn.Module, vocab_size: int) -> Tensor | None:
    """Returns the head's `bias`, if that has a value for each word."""
    bias = getattr(head, "bias", None)
    return bias if isinstance(bias, Tensor) and bias.shape == (vocab_size,) else None


@torch.no_grad()
def initial_model(recipe: Recipe, counts: np.ndarray, backend: str) -> LanguageModel:
    model = LanguageModel(recipe, len(counts), backend, dropout=recipe)
    _draw_weights(model, recipe)
    for stack in model.stacks:
        stack.initialise_vectors()
        if recipe.forget_bias and stack.cell.forget_gate is not None:
            stack.add_forget_bias(recipe.forget_bias)
        for name, weight in stack.named_parameters():
            if "bias_hh" in name and not recipe.recurrent_bias:
                weight.zero_().requires_grad_(False)
    if recipe.unigram_bias and (bias := words_bias(model.head, len(counts))) is not None:
        smoothed = counts + 0.5
        bias.copy_(torch.from_numpy(np.log(smoothed / smoothed.sum())))
    return model


def _draw_weights(model: LanguageModel, recipe: Recipe) -> None:
    """Applies `init_range` and `embedding_std`. The blocks' other weights, and a head's own, stay as built."""
    softmaxes = [module for module in model.modules() if isinstance(module, Softmax)]
    of_words = {model.embedding.weight, *(softmax.weight for softmax in softmaxes)}
    holders = [model.embedding, *model.stacks, model.projection, model.shortcut, *softmaxes]
    in_range = {weight for holder in holders if holder is not None for weight in holder.parameters()}
    for weight in model.parameters():
        if recipe.init_range is not None and weight in in_range:
            weight.uniform_(-recipe.init_range, recipe.init_range)
        if recipe.embedding_std is not None and weight in of_words:
            weight.normal_(0, recipe.embedding_std)
