"""Tools that find out why a gradient is missing or wrong, where a NaN comes from, and where the time goes."""

from wengert.debug.drawing import draw
from wengert.debug.gradient_check import check_grads
from wengert.debug.gradient_explanation import explain_gradient
from wengert.debug.nans import detect_nans
from wengert.debug.printing import print
from wengert.debug.profiling import profile
from wengert.utils.habit_hooks import explain_missing_names as _explain_missing_names

__all__ = ["check_grads", "detect_nans", "draw", "explain_gradient", "print", "profile"]

_explain_missing_names(__name__)
