"""The table of other libraries' habits, from which both the error messages and the porting pages are made.

A *habit* is a name or a call that users know from another library, and that does not work in wengert. The *porting
pages* are the guides in `docs/porting`.

Each library has a TOML file, whose sections are those of its porting page. A row maps one or more spellings, separated
by " | ", to advice in Markdown. The advice is code to write if it starts with a backtick, and otherwise an instruction.
`NAME` in it stands for the name in the spelling. There are three kinds of spelling:

- `torch.cat` or `x.view(shape)` is a name that wengert lacks. Its prefix tells where a user would look for it.
- `~torch.zeros(2, 3)` starts with a name that wengert has, but uses differently.
- `dim=` is a keyword. If its advice has keywords such as `axis=`, it applies only to functions that take one of them.

A spelling that is none of these appears only on the porting page.
"""

import re
import tomllib
from collections.abc import Iterator
from functools import cache
from importlib import resources
from typing import Literal, NamedTuple

LIBRARIES = ("PyTorch", "TensorFlow", "Keras", "JAX", "NumPy")

# For each of wengert's modules and classes, the prefixes that other libraries give to its counterpart.
_PREFIXES = {
    "wg": "torch tf tf.math keras jax lax np",
    "wg.nn": "nn F tf.nn layers losses models jax.nn",
    "wg.nn.initializers": "init initializers",
    "wg.optim": "torch.optim lr_scheduler optimizers schedules optax",
    "wg.random": "torch.random tf.random jax.random np.random",
    "wg.data": "data tf.data",
    "wg.tree": "jax.tree tree_util",
    "wg.linalg": "torch.linalg tf.linalg",
    "wg.fft": "torch.fft",
    "wg.special": "torch.special jax.scipy.special",
    "wg.debug": "jax.debug",
    "wg.distributed": "dist jax.distributed",
    "wg.export": "torch.export jax.export",
    "wg.utils": "torch.utils keras.utils",
    "Tensor": "x",
    "Module": "model",
    "Optimizer": "optimizer",
    "Dataset": "dataset Dataset",
    "Compiled": "jitted",
}
_OWNER_BY_PREFIX = {prefix: owner for owner, prefixes in _PREFIXES.items() for prefix in prefixes.split()}


class Row(NamedTuple):
    """One row of a porting page."""

    section: str
    spellings: list[str]
    advice: str


class Habit(NamedTuple):
    """One spelling from another library, and what to write in wengert.

    Attributes:
        owner: The module or class in which a user would look for `name`. It is "" for a keyword.
    """

    library: str
    spelling: str
    kind: Literal["name", "call", "keyword"]
    owner: str
    name: str
    advice: str

    @property
    def remedy(self) -> str:
        """The clause for an error message."""
        verb = "write " if self.advice.startswith("`") else ""
        return f"for {self.library}'s `{self.spelling}`, {verb}{self.advice}"


def rows(library: str) -> Iterator[Row]:
    """Yield the rows of a library. Advice with `NAME` gives one row for each spelling."""
    text = resources.files(__package__).joinpath(f"{library.lower()}.toml").read_text("utf-8")
    for section, advice_by_spellings in tomllib.loads(text).items():
        for joined, advice in advice_by_spellings.items():
            spellings = joined.split(" | ")
            if "NAME" in advice:
                yield from (Row(section, [x], advice.replace("NAME", _dotted_parts(x)[-1])) for x in spellings)
            else:
                yield Row(section, spellings, advice)


def _dotted_parts(spelling: str) -> list[str]:
    """Return the parts of the dotted name that `spelling` starts with."""
    return re.split(r"[^\w.]", spelling.removeprefix("~"))[0].split(".")


@cache
def habits() -> list[Habit]:
    return [habit for library in LIBRARIES for row in rows(library) for habit in _habits_in(row, library)]


def _habits_in(row: Row, library: str) -> Iterator[Habit]:
    for raw_spelling in row.spellings:
        spelling = raw_spelling.removeprefix("~")
        if re.fullmatch(r"\w+=", spelling):
            yield Habit(library, spelling, "keyword", "", spelling[:-1], row.advice)
            continue
        parts = _dotted_parts(spelling)
        for length in reversed(range(1, len(parts))):  # The longest prefix decides.
            if owner := _OWNER_BY_PREFIX.get(".".join(parts[:length])):
                is_call = raw_spelling.startswith("~")
                yield Habit(library, spelling, "call" if is_call else "name", owner, parts[length], row.advice)
                break
