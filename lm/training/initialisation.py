"""The corpus and the weights that a run starts from."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from lm.data.choosing import grown_vocabulary
from lm.data.corpus import Corpus, load_corpus
from lm.data.vocabulary import UNK_ID
from lm.model import LanguageModel
from lm.runs import model_folder
from lm.training.config import Config, Recipe


def training_corpus(config: Config) -> Corpus:
    """Loads the corpus.

    With `init_from` its words get that model's ids, and with `grow_vocab` the rest get new ones.
    """
    if config.init_from is None:
        return load_corpus(config.data)
    folder = model_folder.locate(config.init_from)
    vocabulary = model_folder.load_vocabulary(folder, model_folder.describe(folder))
    if config.data.grow_vocab and not config.data.has_pieces:
        own = load_corpus(dataclasses.replace(config.data, max_vocab=None)).vocabulary
        vocabulary = grown_vocabulary(vocabulary, own, config.data.max_vocab)
    return load_corpus(config.data, vocabulary)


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
        weights = model_folder.load_model(folder, description, old_size, "unrolled").state_dict()
        model.load_state_dict(_with_new_words(weights, corpus.counts[old_size:], corpus.counts[UNK_ID]))
    return model


def _with_new_words(weights: dict[str, Tensor], counts: np.ndarray, still_unknown: int) -> dict[str, Tensor]:
    """Adds the new words as copies of <unk>, which the model read them as. Each is made as much rarer as its word."""
    grown = dict(weights)
    for name in ("embedding.weight", "head.weight"):
        grown[name] = torch.cat([weights[name], weights[name][UNK_ID].expand(len(counts), -1)])
    log_shares = torch.from_numpy(np.log(np.maximum(counts, 1) / max(counts.sum() + still_unknown, 1))).float()
    grown["head.bias"] = torch.cat([weights["head.bias"], weights["head.bias"][UNK_ID] + log_shares])
    return grown


@torch.no_grad()
def initial_model(recipe: Recipe, counts: np.ndarray, backend: str) -> LanguageModel:
    model = LanguageModel(recipe, len(counts), backend, dropout=recipe)
    for name, parameter in model.named_parameters():
        if recipe.init_range is not None:
            parameter.uniform_(-recipe.init_range, recipe.init_range)
        if recipe.embedding_std is not None and name in ("embedding.weight", "head.weight"):
            parameter.normal_(0, recipe.embedding_std)
        if "bias_hh" in name and not recipe.recurrent_bias:
            parameter.zero_().requires_grad_(False)
    if recipe.forget_bias and recipe.resolved_cell.forget_gate is not None:
        for stack in model.stacks:
            stack.add_forget_bias(recipe.forget_bias)
    if recipe.unigram_bias:
        smoothed = counts + 0.5
        model.head.bias.copy_(torch.from_numpy(np.log(smoothed / smoothed.sum())))
    return model
