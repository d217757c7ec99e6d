"""The constants of the Array API standard."""

from math import e, inf, nan, pi

from wengert.core.dtypes import bool_ as bool

__all__ = ["bool", "e", "inf", "nan", "newaxis", "pi"]

newaxis = None
