"""Builds the module, the callbacks and the loggers that a configuration names."""

import functools
import inspect
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger

from lm.data.corpus import Corpus
from lm.model import LanguageModel
from lm.model.parts import place_of
from lm.runs.figures import tagged_figures
from lm.runs.settings import with_secrets
from lm.system.errors import UserError, explain, first_line
from lm.system.imports import current_folder_searched, import_class
from lm.tracking.loggers.relay import Relay
from lm.training import Config, LanguageModelModule
from lm.training.checkpointing import constructor_arguments


def build_module(config: Config, corpus: Corpus, model: LanguageModel | None = None) -> LanguageModelModule:
    """Builds our own module, or the subclass that `module=` names, with those of these arguments that it takes."""
    if config.module is None:
        return LanguageModelModule(config, corpus, model)
    kind = import_class(config.module, LanguageModelModule)
    try:
        module = kind(**constructor_arguments(kind, {}, {"config": config, "corpus": corpus, "model": model}))
    except Exception as error:  # the class is anyone's
        if explain(error) is not None:
            raise
        raise UserError(
            f"{place_of(error, kind)}{config.module}(config=...) raised {first_line(error)}; "
            "mend it, or its +extra. keys"
        ) from error
    if (part := module.model.changed_part()) is not None:
        raise UserError(
            f"{config.module} changes the network's {part}, so its model could not be saved; "
            "use model.layer= or model.head=, or keep that part beside `self.model`"
        )
    return module


def build_callbacks(config: Config) -> dict[str, Callback]:
    callbacks = {}
    for name, settings in config.callbacks.items():
        if settings is None:
            continue
        callback = _instantiate(f"callbacks.{name}", settings)
        if not isinstance(callback, Callback):
            raise UserError(f"callbacks.{name} is not a callback; give it a _target_, or set it to null")
        callbacks[name] = callback
    return callbacks


@contextmanager
def open_loggers(
    config: Config, folder: Path, resumed_step: int, is_signalled: Callable[[], bool]
) -> Iterator[list[Relay]]:
    """Starts each logger behind its relay. If one cannot start, what the others have added to `folder` is removed."""
    before = set(folder.iterdir())
    with ExitStack() as stack:
        try:
            relays = []
            for name, settings in config.logger.items():
                if settings is not None:
                    key = f"logger.{name}"
                    relay = Relay(key, functools.partial(_build_logger, key, settings, folder, resumed_step))
                    relays.append(stack.enter_context(_closing(relay, is_signalled)))
        except UserError:
            stack.close()
            for path in set(folder.iterdir()) - before:
                shutil.rmtree(path, ignore_errors=True)
            raise
        yield relays


def tell_results(loggers: Sequence[Logger], module: LanguageModelModule, results: dict[str, Any]) -> None:
    """Gives each version of results.json to a logger that has `log_results`, and the final figures to the others."""
    for logger in loggers:
        log_results = getattr(logger, "log_results", None)
        if log_results is not None:
            log_results(module.config.as_settings(), results)
        elif results["status"] != "running":
            logger.log_metrics(tagged_figures(results), results["steps"])


def _build_logger(key: str, settings: Any, folder: Path, resumed_step: int) -> Logger:
    """Builds a logger, with the run's `save_dir` and `resumed_step` if it takes them and its settings lack them."""
    if not isinstance(settings, dict) or "_target_" not in settings:
        raise UserError(f"{key} is not a logger; choose it with logger=, or give it a _target_")
    make = _instantiate(key, settings | {"_partial_": True})
    takes = inspect.signature(make.func).parameters
    offered = {"save_dir": str(folder.absolute()), "resumed_step": resumed_step}
    try:
        logger = make(**{name: value for name, value in offered.items() if name in takes and name not in settings})
    except UserError:
        raise
    except Exception as error:  # the class is anyone's, and may need a server or a login
        raise UserError(f"{key} cannot start ({error}); change its settings, or choose another logger=") from error
    if not isinstance(logger, Logger):
        raise UserError(f"{key} is not a Lightning logger; change its _target_, or set it to null")
    return logger


@contextmanager
def _closing(relay: Relay, is_signalled: Callable[[], bool]) -> Iterator[Relay]:
    """Finalizes the logger when the run is over, and calls its `close` if it has one."""
    succeeded = False
    try:
        yield relay
        succeeded = True
    finally:
        relay.logger.finalize("success" if succeeded else "failed")
        close = getattr(relay.logger, "close", None)
        if close is not None:
            close(succeeded)
        relay.close(is_signalled)


def _instantiate(key: str, settings: Any) -> Any:
    target = settings.get("_target_") if isinstance(settings, dict) else None
    settings = with_secrets(key, settings)
    try:
        with current_folder_searched(str(target)):
            return instantiate(settings, _convert_="all")
    except InstantiationException as error:
        raise UserError(f"{key}: {error.__cause__ or error}") from error
