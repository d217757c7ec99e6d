"""The debugging tools show the sizes and values of each call of a function that is compiled once for all sizes."""

import json

import pytest

import wengert as wg


def test_a_profile_counts_the_bytes_of_each_call(tmp_path):
    gram = wg.jit(lambda x: wg.tanh(x) @ x.T, dynamic=True)
    for rows in (40, 24):
        x = wg.ones((rows, 20))
        with wg.debug.profile() as profile:
            gram(x)
        profile.save(tmp_path / "trace.json")
        events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        assert [event["args"]["bytes"] for event in events if event["args"]["bytes"]] == [4 * rows * 20, 4 * rows**2]


@pytest.mark.heavy
def test_detect_nans_names_the_op_after_a_computed_size():
    mean_log = wg.jit(lambda x: wg.log(x[x > 1] - 3).mean(), dynamic=True)
    for size in (4, 6):
        with pytest.raises(FloatingPointError, match="came from log"), wg.debug.detect_nans():
            mean_log(wg.arange(float(size)))


def test_print_shows_the_sizes_of_each_call(capsys):
    show = wg.jit(lambda x: wg.debug.print("{} {} {:.1f}", x, x.shape, x.shape[0] / 2), dynamic=True)
    show(wg.arange(2))
    show(wg.arange(3))
    assert capsys.readouterr().out == "[0 1] (2,) 1.0\n[0 1 2] (3,) 1.5\n"
