"""What ONNX calls our ops and types. Loading and exporting share these rows."""

from onnx import TensorProto

from normc_ir.core.types import bf16, bool_, f16, f32, f64

# Each key is also the name of NumPy's function, if it has one.
ELEMENTWISE = {
    "negative": "Neg",
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "power": "Pow",
    "abs": "Abs",
    "sign": "Sign",
    "maximum": "Max",
    "minimum": "Min",
    "where": "Where",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "equal": "Equal",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_not": "Not",
}
REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "max": "ReduceMax", "min": "ReduceMin"}
ELEMENT_TYPES = {
    bool_: TensorProto.BOOL,
    f16: TensorProto.FLOAT16,
    bf16: TensorProto.BFLOAT16,
    f32: TensorProto.FLOAT,
    f64: TensorProto.DOUBLE,
}
DTYPE_OF = {int(code): dtype for dtype, code in ELEMENT_TYPES.items()}
