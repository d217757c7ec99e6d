"""What is done to a layer before it has weights takes effect when it creates them."""

import numpy as np
import pytest

import wengert as wg
from wengert import nn


def test_freezing_converting_and_loading_all_apply_at_the_first_call():
    layer = nn.BatchNorm().requires_grad_(False).to(wg.float16)
    layer.load_state_dict({"weight": [2.0, 3.0]}, strict=False)
    layer.load_state_dict({"running_mean": [4.0, 5.0]}, strict=False)
    layer.build(wg.ones((1, 2)))
    assert (layer.weight.tolist(), layer.weight.dtype, layer.weight.requires_grad) == ([2, 3], wg.float16, False)
    assert (layer.running_mean.tolist(), layer.running_mean.dtype) == ([4, 5], wg.float32)


def test_tying_one_weight_leaves_the_initial_values_of_the_others_alone():
    def lstm():
        wg.random.seed(0)
        return nn.LSTM(2)

    tied = lstm()
    tied.input_weight = shared = wg.Variable(wg.ones((3, 8)))
    x = wg.ones((1, 1, 3))
    assert tied.build(x).input_weight is shared
    np.testing.assert_array_equal(tied.hidden_weight, lstm().build(x).hidden_weight)


def test_a_layer_whose_initializer_fails_stays_unbuilt():
    layer = nn.Dense(2, weight_init=lambda key, shape, dtype: wg.ones((3, 2)))
    with pytest.raises(ValueError, match=r"Dense: the initializer of weight gave shape \(3, 2\), not \(4, 2\)"):
        layer(wg.ones(4))
    assert layer(wg.ones(3)).tolist() == [3, 3]


@pytest.mark.parametrize("transform", [wg.remat, wg.vmap])
def test_build_accepts_one_example_inside_another_transform(transform):
    layer = nn.BatchNorm()
    nn.Sequential(transform(layer)).build(wg.ones((1, 1, 3)))
    assert layer.running_mean.tolist() == [0, 0, 0]
