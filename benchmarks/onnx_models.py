"""Each case as onnxruntime's own fused ops, where it has them."""

import onnx.parser

_GROUP = """
    grouped = Constant<value_ints=[0, 32, -1]>()
    ones = Constant<value={dtype}[32] {{{ones}}}>()
    zeros = Constant<value={dtype}[32] {{{zeros}}}>()
    axes = Constant<value_ints=[1, 2]>()
    shape = Shape({x})
    rows = Reshape({x}, grouped)
    normed = InstanceNormalization(rows, ones, zeros)
    image = Reshape(normed, shape)
    scale = Unsqueeze(gamma, axes)
    shift = Unsqueeze(beta, axes)
    scaled = Mul(image, scale)
    {y} = Add(scaled, shift)
"""
# onnxruntime updates the running statistics in place, so they must be values of their own.
_BATCH = """mean = Neg(beta)
    var = Abs(gamma)
    {y}, new_mean, new_var = BatchNormalization<training_mode=1>({x}, gamma, beta, mean, var)"""


def _fill(body, x="x", y="y"):
    return body.format(x=x, y=y, dtype="float", ones=", ".join("1" * 32), zeros=", ".join("0" * 32))


def _channels_last(body):
    return f"""first = Transpose<perm=[0, 3, 1, 2]>(x)
    {_fill(body, "first", "result")}
    y = Transpose<perm=[0, 2, 3, 1]>(result)"""


BODIES = {
    "rms": "y = RMSNormalization(x, gamma)",
    "l2": "y = LpNormalization(x)",
    "layer": "y = LayerNormalization(x, gamma, beta)",
    "group": _fill(_GROUP),
    "group, channels last": _channels_last(_GROUP),
    "instance": "y = InstanceNormalization(x, gamma, beta)",
    "batch train": _fill(_BATCH),
    "batch train, channels last": _channels_last(_BATCH),
    "batch eval": "y = BatchNormalization(x, gamma, beta, mean, var)",
    "add + rms": """y, "", "", h =
        com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-6>(x, residual, gamma)""",
    "adaLN": """axes = Constant<value_ints=[1]>()
        one = Constant<value_float=1.0>()
        gain = Add(scale, one)
        gains = Unsqueeze(gain, axes)
        shifts = Unsqueeze(shift, axes)
        y = LayerNormalization<epsilon=1e-6>(x, gains, shifts)""",
    "group + SiLU": _fill(_GROUP, y="h") + "gate = Sigmoid(h)\ny = Mul(h, gate)",
}


def model_of(case):
    dtype = {"float32": "float", "float16": "float16"}[case.dtype]
    inputs = ", ".join(f"{dtype}{list(x.shape)} {name}" for name, x in case.inputs().items())
    names = ["h", "y"] if case.name == "add + rms" else ["y"]
    outputs = ", ".join(f"{dtype}{list(case.shape)} {name}" for name in names)
    return onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>\n'
        f"norm ({inputs}) => ({outputs}) {{ {BODIES[case.name]} }}"
    )
