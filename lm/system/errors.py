"""Failures that the user can mend, and how commands report them."""

import difflib
import errno
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from lm.system.credentials import without_passwords


class UserError(Exception):
    """Bad input. The message is one line that names the cause and the cure."""


class ArgumentError(UserError, ValueError):
    """A wrong argument to the Python API."""


class CellError(UserError, ValueError):
    """A cell that cannot be traced, found or loaded."""


class InputError(ValueError, RuntimeError):
    """A layer's input is wrong. It has both base types, because PyTorch's layers raise either one."""


class InputTypeError(InputError, TypeError):
    """A layer's input is not even of the right type."""


class BackendError(RuntimeError):
    """A backend cannot run here. The message names the cause and a cure."""


class BuildError(BackendError):
    """The fused kernels cannot be built or loaded here. The other backends need no build."""

    def __init__(self, problem: str, instead: str = "cudnn") -> None:
        super().__init__(problem, instead)
        self.problem = problem  # the cause, then what would make them build
        self.instead = instead

    def __str__(self) -> str:
        return f"{self.problem}, or use backend={self.instead}"


def warn(message: str) -> None:
    """Prints a one-line warning about a problem that does not affect the results."""
    print(f"warning: {without_passwords(message)}", file=sys.stderr)


def first_line(error: BaseException) -> str:
    """Returns an error's type and the first line of its message, as for an error from the user's own code."""
    message = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {without_passwords(message)}"


def line_in(error: BaseException, path: str | None) -> str:
    """Returns "PATH, line N: " to start a message, or "" if the error did not pass through the file `path`.

    N is the last line of that file in the traceback.
    """
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    return f"{path}, line {lines[-1]}: " if lines else ""


def newer_format(path: os.PathLike[str], version: int, known: int) -> UserError:
    return UserError(f"{path} has format version {version}, newer than this wordlm's {known}; upgrade wordlm")


_CURES_BY_ERRNO = {
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT], "free some space"),
    **dict.fromkeys([errno.EACCES, errno.EPERM], "check the path and its permissions"),
    **dict.fromkeys([errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP], "check the path"),
    **dict.fromkeys([errno.EMFILE, errno.ENFILE], "raise the limit on open files (ulimit -n)"),
    errno.EFBIG: "raise the limit on a file's size (ulimit -f), or use a disk that takes larger files",
    errno.EROFS: "use a folder that can be written",
    errno.ENAMETOOLONG: "use a shorter path",
    errno.EIO: "check the disk",
}


def _explain_os_error(error: OSError) -> str:
    cause = error.strerror or str(error) or type(error).__name__
    if error.filename:
        cause = f"{error.filename}: {cause}"
    if isinstance(error, ConnectionError):
        return f"a connection failed ({cause}); check that the server is running and can be reached"
    if error.errno in _CURES_BY_ERRNO:
        return f"{cause}; {_CURES_BY_ERRNO[error.errno]}"
    return f"{type(error).__name__}: {cause}"


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError):
        return True
    return "out of memory" in str(error) or "can't allocate memory" in str(error)


def explain(error: BaseException) -> str | None:
    """Returns a one-line message for a failure that the user can mend, or None if the failure is a bug."""
    if isinstance(error, UserError | BackendError):
        message = str(error)
    elif isinstance(error, OSError):
        message = _explain_os_error(error)
    elif is_out_of_memory(error):
        message = "out of memory; lower model.hidden_size, model.batch_size, model.bptt or data.max_vocab"
    else:
        return None
    return without_passwords(" ".join(message.splitlines()))


@contextmanager
def one_line_errors(reword: Callable[[str], str] = str) -> Iterator[None]:
    """Ends the process with one line for bad input, and quietly for Ctrl-C or a closed pipe."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the flush at exit would fail again
        sys.exit(0)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        message = explain(error)
        if message is None:
            raise
        sys.exit(f"error: {reword(message)}")


def unknown_key(key: str, known: Iterable[str]) -> UserError:
    """Returns the error for an unknown key, with a guess and the valid keys. `known` holds dotted keys."""
    known = list(known)
    section, _, name = key.rpartition(".")
    close = [k for k in known if k.rpartition(".")[2] == name] or difflib.get_close_matches(key, known, 1, 0.75)
    prefix = f"{section}." if any(k.startswith(f"{section}.") for k in known) else ""
    choices = dict.fromkeys(k.removeprefix(prefix).split(".")[0] for k in known if k.startswith(prefix))
    guess = f" (did you mean {close[0]}?)" if close else ""
    keys = f"the keys of {section}" if prefix else "the keys"
    return UserError(f"unknown key {key}{guess}; {keys} are: {', '.join(choices)}")
