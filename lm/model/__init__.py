"""The language model and its perplexity."""

from lm.model.architecture import Architecture, Dropout
from lm.model.network import Features, LanguageModel, State

__all__ = ["Architecture", "Dropout", "Features", "LanguageModel", "State"]
