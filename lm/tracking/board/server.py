"""Serves TensorBoard on loopback, with our view of the runs and our first screen."""

import argparse
import contextlib
import copy
import io
import logging
import zipfile
from pathlib import Path
from typing import Any

from tensorboard import assets, default, program
from tensorboard.plugins import base_plugin
from tensorboard.plugins.projector.projector_plugin import ProjectorPlugin

from lm.system.errors import UserError
from lm.tracking.board.view import RunsView

_LOOPBACK = "127.0.0.1"
_PORTS_TRIED = 100
_HIGHEST_PORT = 65535
_OPENING = Path(__file__).with_name("opening.js")


def serve(folder: Path, port: int) -> None:
    """Prints the address to open, and serves until the process is stopped."""
    logging.getLogger("tensorboard").setLevel(logging.ERROR)
    plugins = [_ProjectorLoader() if plugin is ProjectorPlugin else plugin for plugin in default.get_plugins()]
    board = _Board(plugins, _assets_with_opening, _on_a_free_port)
    # A resumed run's files are read side by side, since its row of results is deleted from among them.
    options = {"reload_multifile": True, "reload_multifile_inactive_secs": -1}
    board.configure(logdir=str(folder.absolute()), host=_LOOPBACK, port=port, window_title="wordlm", **options)
    with contextlib.suppress(KeyboardInterrupt):
        board.main()


class _Board(program.TensorBoard):
    def _make_data_provider(self) -> tuple[RunsView, Any]:
        with contextlib.redirect_stderr(io.StringIO()):  # it advertises its quick loader
            events, multiplexer = super()._make_data_provider()
        return RunsView(events, Path(self.flags.logdir)), multiplexer


class _ProjectorLoader(base_plugin.TBLoader):
    """Gives the projector the runs' own names, since it takes them for paths."""

    def load(self, context: base_plugin.TBContext) -> ProjectorPlugin:
        own = copy.copy(context)
        own.data_provider = context.data_provider.events
        return ProjectorPlugin(own)


class _Server(program.WerkzeugServer):
    def print_serving_message(self) -> None:
        print(f"The board is at {self.get_url()} (Ctrl-C ends it)", flush=True)


def _on_a_free_port(application: Any, flags: argparse.Namespace) -> _Server:
    ports = range(flags.port, min(flags.port + _PORTS_TRIED, _HIGHEST_PORT + 1))
    for port in ports:
        try:
            return _Server(application, argparse.Namespace(**vars(flags) | {"port": port}))
        except program.TensorBoardPortInUseError:
            continue
        except program.TensorBoardServerException as error:
            raise UserError(f"{error.msg}; give another --port") from error
    raise UserError(f"no port from {flags.port} to {ports.stop - 1} can be had; give another --port")


def _assets_with_opening() -> io.BytesIO:
    """Returns TensorBoard's web files, with a page that runs opening.js first."""
    result = io.BytesIO()
    with (
        assets.get_default_assets_zip_provider()() as file,
        zipfile.ZipFile(file) as stock,
        zipfile.ZipFile(result, "w") as ours,
    ):
        for name in stock.namelist():
            content = stock.read(name)
            if name == "index.html":
                content = content.replace(b"<tb-webapp>", b'<script src="opening.js"></script><tb-webapp>')
            ours.writestr(name, content)
        ours.write(_OPENING, _OPENING.name)
    return result
