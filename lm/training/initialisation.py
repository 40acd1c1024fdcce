"""The corpus and the weights that a run starts from."""

import numpy as np
import torch

from lm.data.corpus import Corpus, load_corpus
from lm.model import LanguageModel
from lm.runs import model_folder
from lm.training.config import Config, Recipe


def training_corpus(config: Config) -> Corpus:
    """With `init_from`, words get that model's ids."""
    if config.init_from is None:
        return load_corpus(config.data)
    folder = model_folder.locate(config.init_from)
    return load_corpus(config.data, model_folder.load_vocabulary(folder, model_folder.describe(folder)))


def seeded_model(config: Config, corpus: Corpus) -> LanguageModel:
    """Seeds torch's generators, and draws the weights from them."""
    torch.manual_seed(config.generator_seed)
    return initial_model(config.model, corpus.counts, config.backend)


def first_model(config: Config, corpus: Corpus) -> LanguageModel:
    """The seeded model, with the weights of `init_from` if that is given."""
    model = seeded_model(config, corpus)
    if config.init_from is not None:
        folder = model_folder.locate(config.init_from)
        source = model_folder.load_model(folder, model_folder.describe(folder), model.vocab_size, "unrolled")
        model.load_state_dict(source.state_dict())
    return model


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
