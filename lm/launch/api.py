"""`lm.compose` and `lm.fit`."""

import json
import signal
from collections.abc import Sequence
from typing import Any

from pytorch_lightning import Callback

from lm.cluster.signals import Interrupted
from lm.launch.run import train
from lm.launch.settling import config_for, settle
from lm.settings import attempts
from lm.settings.composing import compose_request
from lm.settings.resolving import Resolution
from lm.training import Config
from lm.training.optim.building import try_optimizer


def compose(overrides: Sequence[str]) -> Config:
    config = config_for(overrides)
    try_optimizer(config.model)
    return config


def fit(overrides: Sequence[str], callbacks: Sequence[Callback], started: float) -> dict[str, Any]:
    request = compose_request(overrides)
    job = None if request.composed.resume else attempts.slurm_job(request.overrides)
    earlier = attempts.earlier_attempt(request.folder, job)
    if earlier is not None and attempts.announce_if_over(earlier):
        return earlier.results
    try:
        config, corpus = settle(Resolution(request, continues=earlier is not None).config(), started)
        results = train(config, request.folder, started, callbacks, job and job.name, corpus)
    except Interrupted as interruption:
        if interruption.number == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(interruption.exit_code) from None
    as_written: dict[str, Any] = json.loads(json.dumps(results))
    return as_written
