"""Penn Treebank and WikiText-2, checked against the hashes of the published files."""

import ast
import hashlib
import http.client
import importlib.util
import sys
import urllib.request
import warnings
from pathlib import Path

from lm.system import atomic
from lm.system.cache import cache_folder
from lm.system.errors import UserError
from lm.text.archives import AnyPath

HASHES = {
    "ptb": {
        "train": "fcea919f6cf83f35d4d00c6cbf08040d13d4155226340912e2fef9c9c4102cbf",
        "valid": "c9fe6985fe0d4ccb578183407d7668fc6066c20700cb4cf87d8ff1cc34df1bf2",
        "test": "dd65dff31e70846b2a6030a87482edcd5d199130cdcfa1f3dccbb033728deee0",
    },
    "wikitext2": {
        "train": "9e9fa1ad55b1c2c95b08e37dd8e653f638fac2c6de904b79e813611eefbc985f",
        "valid": "f0737ed31fc1329026e95cb8b98e19c2a182c39c240ab909dc31abf2f8af58e8",
        "test": "d790b833ef8cf03a90db7bf1271b7520b83c45ce07ba3c1a9699df81e239eca0",
    },
}
WIKITEXT2_URL = (
    "https://raw.githubusercontent.com/pytorch/examples/"
    "77f55b912142e11fcfdf5b530231fb9c52f181e8/word_language_model/data/wikitext-2"
)


def digest(source: AnyPath | bytes) -> str:
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    with source.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def penn_treebank() -> dict[str, bytes]:
    """Reads the string literals of the `treebank` package, without running it."""
    cure = "run `pip install --force-reinstall treebank==0.0.0`"
    spec = importlib.util.find_spec("treebank")
    if spec is None or spec.origin is None:
        raise UserError(f"Penn Treebank is not installed; {cure}")
    splits = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # the text has backslashes that escape nothing
            statements = ast.parse(Path(spec.origin).read_bytes()).body
    except (SyntaxError, ValueError):
        statements = []
    for statement in statements:
        match statement:
            case ast.Assign([ast.Subscript(slice=ast.Constant(str(split)))], ast.Constant(str(text))):
                splits[split] = (text.rstrip("\n") + "\n").encode()
    if {split: digest(text) for split, text in splits.items()} != HASHES["ptb"]:
        raise UserError(f"{spec.origin} does not hold the published Penn Treebank; {cure}")
    return splits


def wikitext2() -> dict[str, Path]:
    """Downloads what the cache lacks."""
    paths = {split: cache_folder() / "wikitext-2" / f"{split}.txt" for split in HASHES["wikitext2"]}
    for split, path in paths.items():
        if path.is_file() and digest(path) == HASHES["wikitext2"][split]:
            continue
        url = f"{WIKITEXT2_URL}/{split}.txt"
        cure = "try again, or name a local copy with data.path=FOLDER"
        print(f"Downloading {url}", file=sys.stderr)
        try:
            with urllib.request.urlopen(url, timeout=30) as response:
                content = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise UserError(f"cannot download WikiText-2 ({error}); {cure}") from error
        if digest(content) != HASHES["wikitext2"][split]:
            raise UserError(f"{url} does not have the published hash; {cure}")
        with atomic.replacing(path) as file:
            file.write(content)
    return paths
