"""Where what can be made or fetched again is kept between runs."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("WENGERT_CACHE") or platformdirs.user_cache_dir("wengert"))
