"""Looks up the names that `wengert.numpy` loads on first use, and explains the names that it lacks."""

import importlib

import numpy as np

from wengert.core import dtypes
from wengert.numpy.scalar_types import number_type

LAZY_MODULES = {"random": "wengert.numpy.random", "testing": "numpy.testing", "typing": "numpy.typing"}

# For each topic that is out of scope, NumPy's names and what to write instead of them.
_OUT_OF_SCOPE = [
    ("strings", "bytes_ char character flexible str_ strings", "keep them in a list, or in an array of NumPy's own"),
    (
        "dates",
        "busday_count busday_offset busdaycalendar datetime64 datetime_as_string datetime_data is_busday isnat "
        "timedelta64",
        "compute with NumPy itself, and convert the result with .astype('int64')",
    ),
    ("objects and records", "object_ rec recarray record void", "use a list, or a dict with an array for each field"),
    ("masked arrays", "ma", "use np.where, the argument where= of a reduction, or np.nanmean and the like"),
    ("matrices", "asmatrix bmat matlib matrix", "use np.array or np.block, and multiply with @"),
    ("files", "fromfile fromregex genfromtxt load loadtxt memmap", "import numpy and write np.asarray(numpy.{}(...))"),
    ("files", "save savetxt savez savez_compressed", "import numpy and pass x.numpy() to numpy.{}"),
]


def look_up(name: str) -> object:
    """Return a lazily loaded module or `bfloat16`, or raise an `AttributeError` that says what to write instead."""
    if name in LAZY_MODULES:
        return importlib.import_module(LAZY_MODULES[name])
    if name == "bfloat16":  # It needs ml_dtypes, which is slow to import.
        return number_type(dtypes.bfloat16())
    message = f"module 'wengert.numpy' has no attribute {name!r}"
    for topic, names, remedy in _OUT_OF_SCOPE:
        if name in names.split():
            raise AttributeError(f"{message}: {topic} are out of scope; {remedy.format(name)}")
    if not name.startswith("_") and name in dir(np):
        message += f"; import numpy and use numpy.{name}, which gives no derivative and does not work under jit or vmap"
    raise AttributeError(message)
