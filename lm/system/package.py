"""wordlm's version, and where its files are."""

from pathlib import Path

VERSION = "0.4.0"

FOLDER = Path(__file__).resolve().parents[1]  # lm/
# A wheel holds conf/ and callbacks/ inside the package; a checkout has them beside it.
CONF_PARENT = FOLDER if (FOLDER / "conf").is_dir() else FOLDER.parent
