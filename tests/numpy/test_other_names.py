"""Each name in `wengert.numpy` is NumPy's, and each name that it lacks raises an error that says what to write."""

import pkgutil

import numpy as np
import pytest

import wengert.numpy as wnp


def test_some_modules_are_numpy_s_own():
    from wengert.numpy import testing, typing

    assert (testing, typing) == (np.testing, np.typing)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("str_", "strings are out of scope"),
        ("datetime64", "dates are out of scope"),
        ("object_", "objects and records are out of scope"),
        ("ma", "masked arrays are out of scope.*np.where"),
        ("matrix", "matrices are out of scope.*@"),
        ("loadtxt", r"files are out of scope.*np.asarray\(numpy.loadtxt"),
        ("save", r"files are out of scope.*x.numpy\(\)"),
        ("ctypeslib", "use numpy.ctypeslib"),
        ("zeroes", "has no attribute 'zeroes'$"),
    ],
)
def test_a_missing_name_says_what_to_write(name, message):
    with pytest.raises(AttributeError, match=message):
        getattr(wnp, name)


def test_no_submodule_hides_one_of_numpy_s_names():
    submodules = {module.name for module in pkgutil.iter_modules(wnp.__path__)}
    assert submodules & {*dir(np), *wnp.__all__} == {"fft", "lib", "linalg", "random"}


def test_no_name_is_defined_twice():
    assert len(dir(wnp)) == len(set(dir(wnp)))
