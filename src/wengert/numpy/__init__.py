"""NumPy's numerical functions on tensors, with NumPy's names, signatures and dtypes.

Write `import wengert.numpy as np`, and a NumPy program can be differentiated, batched and compiled.

>>> import wengert.numpy as np
>>> print(wg.grad(lambda x: np.square(x).sum())(np.add(0, [1.0, 2.0])))
[2. 4.]
"""

# ruff: noqa: F403
import typing as _typing

from wengert.numpy import (
    bit_packing as _bit_packing,
    calculus as _calculus,
    composed_ufuncs as _composed_ufuncs,
    creation as _creation,
    elementwise as _elementwise,
    fft,
    fitting as _fitting,
    functional as _functional,
    grids as _grids,
    histograms as _histograms,
    indexing as _indexing,
    joining as _joining,
    lib,
    linalg,
    matrices as _matrices,
    memory as _memory,
    nan_reductions as _nan_reductions,
    numeric as _numeric,
    other_names as _other_names,
    padding as _padding,
    polynomials as _polynomials,
    printing as _printing,
    products as _products,
    quantiles as _quantiles,
    ranges as _ranges,
    reductions as _reductions,
    scalar_types as _scalar_types,
    sets as _sets,
    shapes as _shapes,
    sorting as _sorting,
    statistics as _statistics,
    vectorizing as _vectorizing,
    windows as _windows,
)
from wengert.numpy.bit_packing import *
from wengert.numpy.calculus import *
from wengert.numpy.composed_ufuncs import *
from wengert.numpy.creation import *
from wengert.numpy.elementwise import *
from wengert.numpy.fitting import *
from wengert.numpy.functional import *
from wengert.numpy.grids import *
from wengert.numpy.histograms import *
from wengert.numpy.indexing import *
from wengert.numpy.joining import *
from wengert.numpy.matrices import *
from wengert.numpy.memory import *
from wengert.numpy.nan_reductions import *
from wengert.numpy.numeric import *
from wengert.numpy.padding import *
from wengert.numpy.polynomials import *
from wengert.numpy.printing import *
from wengert.numpy.products import *
from wengert.numpy.quantiles import *
from wengert.numpy.ranges import *
from wengert.numpy.reductions import *
from wengert.numpy.scalar_types import *
from wengert.numpy.sets import *
from wengert.numpy.shapes import *
from wengert.numpy.sorting import *
from wengert.numpy.statistics import *
from wengert.numpy.ufuncs import ufunc
from wengert.numpy.vectorizing import *
from wengert.numpy.windows import *

# Type checkers must not see `__getattr__`, or they would accept any name.
if _typing.TYPE_CHECKING:
    from numpy import testing as testing, typing as typing

    from wengert.numpy import random as random

    bfloat16: _scalar_types.NumberType
else:

    def __getattr__(name: str) -> object:
        return globals().setdefault(name, _other_names.look_up(name))

    def __dir__() -> list[str]:
        return [*__all__, *_other_names.LAZY_MODULES, "bfloat16"]


__all__ = ["fft", "lib", "linalg", "ufunc"]
__all__ += _bit_packing.__all__
__all__ += _calculus.__all__
__all__ += _composed_ufuncs.__all__
__all__ += _creation.__all__
__all__ += _elementwise.__all__
__all__ += _fitting.__all__
__all__ += _functional.__all__
__all__ += _grids.__all__
__all__ += _histograms.__all__
__all__ += _indexing.__all__
__all__ += _joining.__all__
__all__ += _matrices.__all__
__all__ += _memory.__all__
__all__ += _nan_reductions.__all__
__all__ += _numeric.__all__
__all__ += _padding.__all__
__all__ += _polynomials.__all__
__all__ += _printing.__all__
__all__ += _products.__all__
__all__ += _quantiles.__all__
__all__ += _ranges.__all__
__all__ += _reductions.__all__
__all__ += _scalar_types.__all__
__all__ += _sets.__all__
__all__ += _shapes.__all__
__all__ += _sorting.__all__
__all__ += _statistics.__all__
__all__ += _vectorizing.__all__
__all__ += _windows.__all__
