"""Where compiled kernels, tokenised corpora and downloads are kept."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    if folder := os.environ.get("WORDLM_CACHE"):
        return Path(folder).expanduser()
    return platformdirs.user_cache_path("wordlm", appauthor=False)
