"""Why is my gradient None, NaN or slow?"""

from wengert.debug.checking import check_grads
from wengert.debug.drawing import draw
from wengert.debug.explaining import explain_gradient
from wengert.debug.nans import detect_nans
from wengert.debug.printing import print
from wengert.debug.profiling import profile

__all__ = ["check_grads", "detect_nans", "draw", "explain_gradient", "print", "profile"]
