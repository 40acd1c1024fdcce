"""The language model and its perplexity."""

from lm.model.architecture import Architecture, Dropout
from lm.model.network import Features, LanguageModel, Matrix, State

__all__ = ["Architecture", "Dropout", "Features", "LanguageModel", "Matrix", "State"]
