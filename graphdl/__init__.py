"""graphdl: write a model once in NumPy-like Python; run it define-by-run, or compiled to one native call."""

import pkgutil

# An installed copy keeps backends/ and models/ inside this package, the checkout keeps them beside it.
__path__ = pkgutil.extend_path(__path__, __name__)

from . import checkpoint, linalg, nn, optim, random
from .autodiff import custom_gradient, grad, gradients, value_and_grad
from .checkpoint import restore, save
from .compile.function import Compiled, RetraceWarning, compile
from .dtypes import bool_ as bool
from .dtypes import float32, float64, int32, int64, uint8, uint32, uint64
from .errors import GradientError, TraceError
from .graph import Graph, placeholder
from .loop import scan
from .ops.creation import arange, eye, full, full_like, linspace, ones, ones_like, zeros, zeros_like
from .ops.elementwise import (
    abs,
    add,
    astype,
    bitwise_and,
    bitwise_invert,
    bitwise_or,
    bitwise_xor,
    ceil,
    check_range,
    clip,
    cos,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    log_sigmoid,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    pow,
    remainder,
    sigmoid,
    sign,
    sin,
    softplus,
    sqrt,
    square,
    subtract,
    tanh,
    where,
)
from .ops.indexing import argsort, searchsorted, sort, take, take_along_axis
from .ops.products import einsum, matmul, tensordot
from .ops.reductions import (
    all,
    any,
    argmax,
    argmin,
    cumulative_sum,
    log_softmax,
    logsumexp,
    max,
    mean,
    min,
    prod,
    softmax,
    std,
    sum,
    var,
)
from .ops.shapes import broadcast_to, expand_dims, matrix_transpose, moveaxis, permute_dims, reshape, squeeze
from .ops.sparse import SparseMatrix
from .ops.windows import concat, flip, pad, split, stack
from .state import no_grad
from .tensor import Tensor, Variable, asarray, tensor

__version__ = "0.1.0"
