"""Spares each tiny run what Hydra, Lightning and torch would work out again, which takes longer than the run.

Of configuration files it remembers only wordlm's and Hydra's own. Tests in other processes go without it.
"""

import contextlib
import copy
import dataclasses
import functools
import pickle

from hydra._internal import config_loader_impl
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.hydra import Hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from lightning_fabric.utilities import registry

from lm.runs.settings import conf_folder

_load_config = ConfigRepository.load_config
_merge_configs = ConfigLoaderImpl._compose_config_from_defaults_list
_list_defaults = config_loader_impl.create_defaults_list
_get_mode = Hydra.get_mode
_listed = {}
_loaded = {}
_merged = {}


def install():
    ConfigRepository.load_config = _load_once
    ConfigLoaderImpl._compose_config_from_defaults_list = _merge_once
    config_loader_impl.create_defaults_list = _list_once
    Hydra.get_mode = _mode_if_given
    OverridesParser.create = functools.cache(OverridesParser.create)
    OverridesParser.parse_rule = functools.cache(OverridesParser.parse_rule)
    ConfigRepository.__deepcopy__ = lambda repository, _: copy.copy(repository)  # A copy only gets other sources.
    registry.entry_points = functools.cache(registry.entry_points)
    with contextlib.suppress(ImportError):  # It needs the `onnx` extra.
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))


def _has_only_our_files(repository):
    return all(source.scheme() != "file" or source.path == str(conf_folder()) for source in repository.get_sources())


def _load_once(repository, config_path):
    if not _has_only_our_files(repository):
        return _load_config(repository, config_path)
    if config_path not in _loaded:
        _loaded[config_path] = _load_config(repository, config_path)
    return _loaded[config_path]


def _list_once(repo, config_name, overrides_list, **options):
    if not _has_only_our_files(repo):
        return _list_defaults(repo, config_name, overrides_list, **options)
    overrides_list = [each for each in overrides_list if not each.is_sweep_override()]  # Hydra passes over these too.
    of_groups = [each for each in overrides_list if repo.group_exists(each.key_or_group)]
    key = (config_name, *options.values(), *(each.input_line for each in of_groups))
    if key not in _listed:
        _listed[key] = _list_defaults(repo, config_name, of_groups, **options)
    of_keys = [each for each in overrides_list if each not in of_groups]
    return dataclasses.replace(_listed[key], config_overrides=[*_listed[key].config_overrides, *of_keys])


def _mode_if_given(hydra, config_name, overrides):
    """Hydra composes everything once more to look for `hydra.mode`, which none of our files sets."""
    names_more = any(word.startswith(("hydra.mode", "hydra.searchpath")) for word in overrides)
    if names_more or not _has_only_our_files(hydra.config_loader.repository):
        return _get_mode(hydra, config_name, overrides)
    return None


def _merge_once(loader, defaults, repo):
    key = tuple((default.config_path, default.package) for default in defaults)
    if _has_only_our_files(repo) and key in _merged:
        return pickle.loads(_merged[key])
    merged = _merge_configs(loader, defaults, repo)
    _loaded.clear()  # Merging has taken over their nodes.
    if _has_only_our_files(repo):
        _merged[key] = pickle.dumps(merged)
    return merged
