"""The dtype bfloat16, in a module of its own so that only its users load ml_dtypes."""

from wengert.core import dtypes

bfloat16 = dtypes.bfloat16()
