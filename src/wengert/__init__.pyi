# The list of public names. Type checkers and editors read it, and so does `__init__.py`.

from wengert import (
    data as data,
    debug as debug,
    distributed as distributed,
    export as export,
    fft as fft,
    linalg as linalg,
    nn as nn,
    optim as optim,
    random as random,
    special as special,
    tree as tree,
)
from wengert.arrays.arranging import (
    meshgrid as meshgrid,
    pad as pad,
    repeat as repeat,
    roll as roll,
    tile as tile,
    tril as tril,
    triu as triu,
)
from wengert.arrays.bfloat16 import bfloat16 as bfloat16
from wengert.arrays.closeness import allclose as allclose, isclose as isclose
from wengert.arrays.constants import bool as bool, e as e, inf as inf, nan as nan, newaxis as newaxis, pi as pi
from wengert.arrays.creation import (
    arange as arange,
    asarray as asarray,
    empty as empty,
    empty_like as empty_like,
    eye as eye,
    from_dlpack as from_dlpack,
    full as full,
    full_like as full_like,
    linspace as linspace,
    ones as ones,
    ones_like as ones_like,
    tensor as tensor,
    zeros as zeros,
    zeros_like as zeros_like,
)
from wengert.arrays.einsum import einsum as einsum
from wengert.arrays.elementwise import (
    abs as abs,
    acos as acos,
    acosh as acosh,
    add as add,
    asin as asin,
    asinh as asinh,
    atan as atan,
    atan2 as atan2,
    atanh as atanh,
    bitwise_and as bitwise_and,
    bitwise_invert as bitwise_invert,
    bitwise_left_shift as bitwise_left_shift,
    bitwise_or as bitwise_or,
    bitwise_right_shift as bitwise_right_shift,
    bitwise_xor as bitwise_xor,
    ceil as ceil,
    clip as clip,
    conj as conj,
    copysign as copysign,
    cos as cos,
    cosh as cosh,
    divide as divide,
    equal as equal,
    exp as exp,
    expm1 as expm1,
    floor as floor,
    floor_divide as floor_divide,
    greater as greater,
    greater_equal as greater_equal,
    hypot as hypot,
    imag as imag,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    less as less,
    less_equal as less_equal,
    log as log,
    log1p as log1p,
    log2 as log2,
    log10 as log10,
    logaddexp as logaddexp,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    maximum as maximum,
    minimum as minimum,
    multiply as multiply,
    nan_to_num as nan_to_num,
    negative as negative,
    nextafter as nextafter,
    not_equal as not_equal,
    positive as positive,
    pow as pow,
    real as real,
    reciprocal as reciprocal,
    remainder as remainder,
    round as round,
    sign as sign,
    signbit as signbit,
    sin as sin,
    sinh as sinh,
    sqrt as sqrt,
    square as square,
    subtract as subtract,
    tan as tan,
    tanh as tanh,
    trunc as trunc,
    where as where,
)
from wengert.arrays.indexing import (
    dynamic_slice as dynamic_slice,
    dynamic_update_slice as dynamic_update_slice,
    scatter_add as scatter_add,
    segment_sum as segment_sum,
    take as take,
    take_along_axis as take_along_axis,
)
from wengert.arrays.inspection import (
    __array_namespace_info__ as __array_namespace_info__,
    broadcast_shapes as broadcast_shapes,
    can_cast as can_cast,
    finfo as finfo,
    iinfo as iinfo,
    isdtype as isdtype,
    result_type as result_type,
)
from wengert.arrays.products import dot as dot, matmul as matmul, tensordot as tensordot, vecdot as vecdot
from wengert.arrays.reductions import (
    all as all,
    any as any,
    argmax as argmax,
    argmin as argmin,
    max as max,
    mean as mean,
    min as min,
    prod as prod,
    std as std,
    sum as sum,
    var as var,
)
from wengert.arrays.sequences import (
    convolve as convolve,
    cumulative_prod as cumulative_prod,
    cumulative_sum as cumulative_sum,
    diff as diff,
    interp as interp,
)
from wengert.arrays.shaping import (
    astype as astype,
    broadcast_arrays as broadcast_arrays,
    broadcast_to as broadcast_to,
    concat as concat,
    expand_dims as expand_dims,
    flip as flip,
    matrix_transpose as matrix_transpose,
    moveaxis as moveaxis,
    permute_dims as permute_dims,
    reshape as reshape,
    split as split,
    squeeze as squeeze,
    stack as stack,
    unstack as unstack,
)
from wengert.arrays.sorting import (
    argsort as argsort,
    count_nonzero as count_nonzero,
    isin as isin,
    nonzero as nonzero,
    searchsorted as searchsorted,
    sort as sort,
    top_k as top_k,
    unique_all as unique_all,
    unique_counts as unique_counts,
    unique_inverse as unique_inverse,
    unique_values as unique_values,
)
from wengert.arrays.statistics import (
    logsumexp as logsumexp,
    median as median,
    nanmean as nanmean,
    nansum as nansum,
    quantile as quantile,
)
from wengert.checkpoint.files import load as load, save as save
from wengert.checkpoint.training import Checkpoint as Checkpoint, latest_checkpoint as latest_checkpoint
from wengert.core.devices import devices as devices
from wengert.core.dtypes import (
    complex64 as complex64,
    complex128 as complex128,
    float16 as float16,
    float32 as float32,
    float64 as float64,
    int8 as int8,
    int16 as int16,
    int32 as int32,
    int64 as int64,
    uint8 as uint8,
    uint16 as uint16,
    uint32 as uint32,
    uint64 as uint64,
)
from wengert.solvers.roots import root as root
from wengert.sparsity.jacobians import sparse_hessian as sparse_hessian, sparse_jacobian as sparse_jacobian
from wengert.tensors.scopes import (
    default_dtype as default_dtype,
    device as device,
    no_grad as no_grad,
    no_jit as no_jit,
    set_default_dtype as set_default_dtype,
)
from wengert.tensors.tape import GradientTape as GradientTape
from wengert.tensors.tensor import Tensor as Tensor
from wengert.tensors.variable import Variable as Variable
from wengert.transforms.autograph.calls import autograph as autograph
from wengert.transforms.callback import callback as callback
from wengert.transforms.collectives import (
    all_gather as all_gather,
    all_to_all as all_to_all,
    axis_index as axis_index,
    pmax as pmax,
    pmean as pmean,
    pmin as pmin,
    ppermute as ppermute,
    psum as psum,
)
from wengert.transforms.control import (
    cond as cond,
    fori_loop as fori_loop,
    remat as remat,
    scan as scan,
    switch as switch,
    while_loop as while_loop,
)
from wengert.transforms.custom import custom_jvp as custom_jvp, custom_vjp as custom_vjp
from wengert.transforms.forward import jvp as jvp
from wengert.transforms.jacobians import hessian as hessian, jacfwd as jacfwd, jacrev as jacrev
from wengert.transforms.jit.compiled import jit as jit, make_program as make_program
from wengert.transforms.pmap import pmap as pmap
from wengert.transforms.reverse import (
    grad as grad,
    gradients as gradients,
    stop_gradient as stop_gradient,
    value_and_grad as value_and_grad,
    vjp as vjp,
    watch as watch,
)
from wengert.transforms.vmap import vmap as vmap

__version__: str
__array_api_version__: str
