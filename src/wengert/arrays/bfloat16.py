"""The bfloat16 dtype. It has a module of its own so that ml_dtypes is imported only when `wg.bfloat16` is used."""

from wengert.core import dtypes

bfloat16 = dtypes.bfloat16()
