"""The location of the folder that keeps compiled code and downloads between runs."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    """Return the folder that the environment variable `WENGERT_CACHE` names, or else the user's cache folder."""
    return Path(os.environ.get("WENGERT_CACHE") or platformdirs.user_cache_dir("wengert"))
