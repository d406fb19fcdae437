"""Write a model once in NumPy-like Python, and run it define-by-run or compiled to one native call.

The array functions have NumPy's names, and take tensors, arrays, lists and numbers. `grad` differentiates a function,
`compile` makes it fast, and `Variable` holds what changes. Layers are in `graphdl.nn`, optimisers in `graphdl.optim`,
and finished scikit-learn estimators in `graphdl.models`.

The examples in the docstrings assume these imports:

>>> import numpy as np
>>> import graphdl as gd
>>> from graphdl import nn, optim
"""

import math
import pkgutil

# An installed copy keeps backends/ and models/ inside this package, the checkout keeps them beside it.
__path__ = pkgutil.extend_path(__path__, __name__)

from . import methods  # noqa: F401  # first, since it completes Tensor

# isort: split
from . import checkpoint, linalg, nn, ops, optim, random
from .autodiff.custom import custom_gradient
from .autodiff.derivatives import grad, value_and_grad, vjp
from .autodiff.tensors import gradients
from .base.dtypes import bool_ as bool
from .base.dtypes import float32, float64, int32, int64, uint8, uint32, uint64
from .base.errors import DeviceError, GradientError, TraceError
from .checkpoint import restore, save
from .core import Tensor, Variable, default_device, device, from_dlpack, no_grad
from .core.leaves import tensor
from .debug.watching import no_compile, stop_at_non_finite
from .devices.threads import get_num_threads, set_num_threads
from .eager.functions import *  # noqa: F403
from .export import ExportError, export_onnx
from .guards.watch import pure
from .jit.cache import RetraceWarning
from .jit.function import Compiled, compile
from .jit.static import Graph, placeholder
from .ops.inspection import API_VERSIONS as _API_VERSIONS
from .ops.inspection import __array_namespace_info__, can_cast, finfo, iinfo, isdtype
from .ops.products import matmul_precision
from .ops.promotion import result_type
from .ops.sparse import SparseMatrix
from .transforms.branch import cond
from .transforms.deferring import batched
from .transforms.jacobians import hessian, jacobian, jvp
from .transforms.loop import scan, while_loop
from .transforms.mapping import vmap
from .transforms.recomputing import rematerialize

e, inf, nan, pi, newaxis = math.e, math.inf, math.nan, math.pi, None

__version__ = "0.1.0"
__array_api_version__ = _API_VERSIONS[-1]

__all__ = [
    "Compiled",
    "DeviceError",
    "ExportError",
    "GradientError",
    "Graph",
    "RetraceWarning",
    "SparseMatrix",
    "Tensor",
    "TraceError",
    "Variable",
    "__array_namespace_info__",
    "batched",
    "bool",
    "can_cast",
    "checkpoint",
    "compile",
    "cond",
    "custom_gradient",
    "default_device",
    "device",
    "e",
    "export_onnx",
    "finfo",
    "float32",
    "float64",
    "from_dlpack",
    "get_num_threads",
    "grad",
    "gradients",
    "hessian",
    "iinfo",
    "inf",
    "int32",
    "int64",
    "isdtype",
    "jacobian",
    "jvp",
    "linalg",
    "matmul_precision",
    "nan",
    "newaxis",
    "nn",
    "no_compile",
    "no_grad",
    "optim",
    "pi",
    "placeholder",
    "pure",
    "random",
    "rematerialize",
    "restore",
    "result_type",
    "save",
    "scan",
    "set_num_threads",
    "stop_at_non_finite",
    "tensor",
    "uint8",
    "uint32",
    "uint64",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
__all__ += ops.__all__
