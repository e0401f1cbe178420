"""normc: write a normalization program once; run, print, check and compile it."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

import normc.interop  # noqa: F401 (it teaches jit about Dask's arrays)
from normc.checking.compare import Report, check
from normc.jit.gradients import grad
from normc.jit.jitted import jit
from normc.jit.kernel import Kernel
from normc.jit.kernel import compile_graph as compile
from normc.programs import (
    batch_norm_eval,
    batch_norm_train,
    batch_norm_train_stats,
    group_norm,
    instance_norm,
    l2_normalize,
    layer_norm,
    rms_norm,
)
from normc.tracing.functions.elementwise import abs_ as abs
from normc.tracing.functions.elementwise import (
    add,
    astype,
    clip,
    divide,
    equal,
    exp,
    greater,
    greater_equal,
    less,
    less_equal,
    log,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    power,
    rsqrt,
    sigmoid,
    sign,
    sqrt,
    square,
    stop_gradient,
    subtract,
    tanh,
    where,
)
from normc.tracing.functions.reductions import matmul, mean, std, var
from normc.tracing.functions.reductions import max_ as max
from normc.tracing.functions.reductions import min_ as min
from normc.tracing.functions.reductions import sum_ as sum
from normc.tracing.functions.views import broadcast_to, expand_dims, reshape, transpose
from normc.tracing.tensor import Tensor
from normc.tracing.trace import trace
from normc_ir.core.errors import (
    ArgumentError,
    AxisError,
    DTypeError,
    GraphError,
    MissingExtraError,
    NormcError,
    ParseError,
    ShapeError,
    TraceError,
)
from normc_ir.core.graph import Graph
from normc_ir.core.sizes import Shape
from normc_ir.core.types import TensorType, bf16, bool_, f16, f32, f64
from normc_ir.interpreter import interpret
from normc_ir.passes.derivatives import jvp, vjp, vjp_pair
from normc_ir.passes.simplify import optimize
from normc_ir.text.parser import parse

if TYPE_CHECKING:
    from normc import bounds, layers

__all__ = [
    "ArgumentError",
    "AxisError",
    "DTypeError",
    "Graph",
    "GraphError",
    "Kernel",
    "MissingExtraError",
    "NormcError",
    "ParseError",
    "Report",
    "Shape",
    "ShapeError",
    "Tensor",
    "TensorType",
    "TraceError",
    "abs",
    "add",
    "astype",
    "batch_norm_eval",
    "batch_norm_train",
    "batch_norm_train_stats",
    "bf16",
    "bool_",
    "bounds",
    "broadcast_to",
    "check",
    "clip",
    "compile",
    "divide",
    "equal",
    "exp",
    "expand_dims",
    "f16",
    "f32",
    "f64",
    "grad",
    "greater",
    "greater_equal",
    "group_norm",
    "instance_norm",
    "interpret",
    "jit",
    "jvp",
    "l2_normalize",
    "layer_norm",
    "layers",
    "less",
    "less_equal",
    "log",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "multiply",
    "negative",
    "not_equal",
    "optimize",
    "parse",
    "power",
    "reshape",
    "rms_norm",
    "rsqrt",
    "sigmoid",
    "sign",
    "sqrt",
    "square",
    "std",
    "stop_gradient",
    "subtract",
    "sum",
    "tanh",
    "trace",
    "transpose",
    "var",
    "vjp",
    "vjp_pair",
    "where",
]
__version__ = "0.1.0"


def __getattr__(name: str) -> ModuleType:
    """These load on first use, which keeps `import normc` quick and the extras optional."""
    if name in ("bounds", "layers", "onnx", "torch"):
        return importlib.import_module(f"normc.{name}")
    raise AttributeError(f"module 'normc' has no attribute {name!r}")
