"""The counterpart of `numpy.lib`, of which wengert has only `stride_tricks.sliding_window_view`."""

from wengert.numpy.lib import stride_tricks

__all__ = ["stride_tricks"]
