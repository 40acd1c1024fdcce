"""Finds the files of the user's own code, and tells whether two versions of one do the same. Nothing is run."""

import ast
import contextlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

from lm.system.imports import current_folder_searched

_NEVER_THE_USERS = {"lm", "torch", "pytorch_lightning", *sys.stdlib_module_names}
_INSTALLED = {"site-packages", "dist-packages"}
_first_read: WeakKeyDictionary[ModuleType, tuple[object, bytes]] = WeakKeyDictionary()


def is_users(module: str) -> bool:
    """Returns whether a loaded module is `__main__` or the user's own code, as opposed to a library."""
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    is_a_library = module.partition(".")[0] in _NEVER_THE_USERS or not _INSTALLED.isdisjoint(file.parts)
    return module == "__main__" or (module in sys.modules and not is_a_library)


def file_of(module: str) -> Path | None:
    """Returns the Python file that importing this module would run, without importing it or its packages."""
    loaded = getattr(sys.modules.get(module), "__file__", None)
    if loaded is None:
        top, *inner = module.split(".")
        spec = None
        with current_folder_searched(module), contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(top)
        for name in inner:
            folders = list(spec.submodule_search_locations or []) if spec else []
            spec = importlib.machinery.PathFinder.find_spec(name, folders)
        loaded = spec and spec.origin
    return Path(loaded) if loaded and loaded.endswith(".py") and Path(loaded).is_file() else None


def files_behind(import_path: str) -> dict[str, Path]:
    """Returns the file of the path's module, and those that it imports at any remove, by module.

    Installed packages are left out, except the one that the path itself names.
    """
    own_package = import_path.partition(".")[0]
    files: dict[str, Path] = {}
    waiting = [import_path.rpartition(".")[0]]
    while waiting:
        module = waiting.pop()
        package = module.partition(".")[0]
        file = None if module in files or package in _NEVER_THE_USERS else file_of(module)
        if file is not None and (package == own_package or _INSTALLED.isdisjoint(file.parts)):
            files[module] = file
            waiting += _imported_by(module, file)
    return files


def text_in_use(module: str, file: Path) -> bytes:
    """Returns a module's source as it was when first read here, since later edits do not affect the running code."""
    loaded = sys.modules.get(module)
    if loaded is None:
        return file.read_bytes()
    if loaded not in _first_read or _first_read[loaded][0] is not loaded.__spec__:  # A reload gives it a new spec.
        _first_read[loaded] = (loaded.__spec__, file.read_bytes())
    return _first_read[loaded][1]


def _imported_by(module: str, file: Path) -> Iterator[str]:
    """Yields the names in the file's import statements. Those that are not modules will have no file."""
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    with contextlib.suppress(SyntaxError, ImportError, ValueError):  # importing it has reported any such fault
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from [origin, *(f"{origin}.{alias.name}" for alias in node.names)]


def do_the_same(old: bytes, new: bytes, names: Collection[str] | None) -> bool:
    """Returns whether two versions of a file differ only in comments, layout and definitions that `names` do not use.

    With no `names`, every definition counts.
    """
    try:
        return old == new or _statements(old, names) == _statements(new, names)
    except (SyntaxError, ValueError, RecursionError):
        return False


def statements_behind(import_path: str, texts: Mapping[str, bytes]) -> dict[str, list[str]]:
    """Returns, for each module in `texts`, the statements that can affect the object at `import_path`."""
    own_module, _, name = import_path.rpartition(".")
    statements = {}
    for module, text in texts.items():
        try:
            statements[module] = _statements(text, [name] if module == own_module else None)
        except (SyntaxError, ValueError, RecursionError):
            statements[module] = [repr(text)]
    return statements


def _statements(source: bytes, names: Collection[str] | None) -> list[str]:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    statements = [node for node in tree.body if not _runs_only_as_a_script(node)]
    if names is not None:
        statements = _used_by(statements, set(names))
    return [ast.unparse(node) for node in statements]


def _runs_only_as_a_script(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _used_by(statements: list[ast.stmt], names: set[str]) -> list[ast.stmt]:
    """Returns the statements that define these names or what they use, and those that do more than define a name."""
    while True:
        kept = [node for node in statements if (defined := _defined_by(node)) is None or defined & names]
        used = {part.id for node in kept for part in ast.walk(node) if isinstance(part, ast.Name)}
        if used <= names:
            return kept
        names |= used


def _defined_by(node: ast.stmt) -> set[str] | None:
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom) and node.names[0].name != "*":
        return {alias.asname or alias.name.partition(".")[0] for alias in node.names}
    if isinstance(node, ast.Assign) and all(isinstance(target, ast.Name) for target in node.targets):
        return {ast.unparse(target) for target in node.targets}
    return None
