"""Builds an untrained model of a preset's shape on Penn Treebank's vocabulary. Weights do not affect its speed."""

import tempfile
from pathlib import Path

from lm.data.corpus import load_corpus
from lm.inference.loading import open_runs
from lm.inference.trained import TrainedModel
from lm.launch.settling import config_for
from lm.runs import model_folder
from lm.training.config import Config
from lm.training.initialisation import initial_model


def preset_config(preset: str) -> Config:
    return config_for([f"model={preset}"])


def untrained_model(preset: str) -> TrainedModel:
    config = preset_config(preset)
    corpus = load_corpus(config.data)
    with tempfile.TemporaryDirectory() as folder:
        model = initial_model(config.model, corpus.counts, "fused")
        model_folder.save(Path(folder) / "model", model, corpus.vocabulary, config.data, corpus.token_hashes)
        return open_runs([folder])
