"""Where compiled kernels, tokenised corpora and downloads are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if folder := os.environ.get("WORDLM_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "wordlm"
