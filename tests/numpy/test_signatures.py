"""`wengert.numpy` has all that `jax.numpy` shares with NumPy, and its functions have NumPy's parameters."""

import inspect

import numpy as np
import pytest

import wengert.numpy as wnp
from tests.support.heavy import jax

MODULES = {"": (np, wnp), "linalg": (np.linalg, wnp.linalg), "fft": (np.fft, wnp.fft)}
FILES_STRINGS_AND_OBJECTS = {"character", "flexible", "fromfile", "load", "object_", "save", "savez"}

# NumPy lists these parameters, but rejects them or keeps them for its own use.
UNUSABLE_PARAMETERS = {
    "einsum_path": {"einsum_call"},
    "matmul": {"axis", "keepdims"},
    "matvec": {"axis", "keepdims"},
    "vecmat": {"axis", "keepdims"},
}
UNSUPPORTED_PARAMETERS = {"signature"}  # It selects a loop of a ufunc, which `dtype` does too.
WITHOUT_TRUE_SIGNATURE = {"arange", "fromstring"}  # NumPy has none for these, or one that its function does not obey.


@pytest.mark.heavy
@pytest.mark.parametrize("module", MODULES)
def test_every_name_of_jax_that_numpy_has_exists(module):
    theirs, ours = MODULES[module]
    names = {name for name in dir(getattr(jax.numpy, module) if module else jax.numpy) if not name.startswith("_")}
    assert len(names) > 10
    assert (names & set(dir(theirs))) - set(dir(ours)) - FILES_STRINGS_AND_OBJECTS == set()


def differences(name, theirs, ours):
    """Return the parameters of NumPy's function that ours lacks, or takes in another position or manner."""
    ignored = UNUSABLE_PARAMETERS.get(name, set()) | UNSUPPORTED_PARAMETERS
    expected = [x for x in inspect.signature(theirs).parameters.values() if x.name not in ignored]
    actual = list(inspect.signature(ours).parameters.values())

    def described(parameters):
        # The order of keywords does not matter, and a function may spell out what NumPy takes as `**kwargs`.
        named = [x for x in parameters if x.kind is not x.VAR_KEYWORD]
        return {(x.name, x.kind, None if x.kind is x.KEYWORD_ONLY else position) for position, x in enumerate(named)}

    return sorted(name for name, *_ in described(expected) - described(actual))


@pytest.mark.parametrize("module", MODULES)
def test_parameters_have_numpy_s_names_and_order(module):
    if np.lib.NumpyVersion(np.__version__) < "2.4.0":
        pytest.skip("older versions have deprecated parameters, and no signatures for the functions written in C")
    theirs, ours = MODULES[module]
    names = {name for name in ours.__all__ if inspect.isfunction(getattr(ours, name))} - WITHOUT_TRUE_SIGNATURE
    if ours is wnp:
        names |= {"poly1d", "vectorize"}
    assert len(names) > 10
    found = {name: differences(name, getattr(theirs, name), getattr(ours, name)) for name in names}
    assert {name: parameters for name, parameters in found.items() if parameters} == {}
