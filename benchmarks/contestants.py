"""Each contestant turns a case into a call without arguments, after any set-up and conversion."""

import functools
import inspect
import os

import numpy as np

import normc as nc
import onednn


def cores():
    return len(os.sched_getaffinity(0))


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def textbook(case):
    return functools.partial(case.program.textbook, np, *case.inputs().values())


def kernel(case, target="numpy"):
    forward, inputs = nc.compile(case.graph(), target), list(case.inputs().values())
    if not case.training:
        return functools.partial(forward, *inputs)
    backward, cotangents = nc.compile(nc.vjp(case.graph()), target), case.cotangents()
    return lambda: (*as_list(forward(*inputs)), *backward(*inputs, *cotangents))


def saved_pair(case, target="numpy"):
    forward, backward = (nc.compile(graph, target) for graph in nc.vjp_pair(case.graph()))
    inputs, cotangents = list(case.inputs().values()), case.cotangents()
    count = len(cotangents)

    def step():
        results = forward(*inputs)
        return *results[:count], *backward(*inputs, *results[count:], *cotangents)

    return step


def direct(case, target="auto"):
    """A built-in called on arrays, or a user's function under nc.jit."""
    function = case.program.function
    if target != "auto" or inspect.isfunction(function):
        function = nc.jit(function, target=target)
    call = inspect.signature(function).bind(**case.inputs(), **case.program.options)
    return functools.partial(function, *call.args, **call.kwargs)


def torch_call(case, function, dtype=None):
    import torch

    torch.set_num_threads(cores())
    torch.set_grad_enabled(case.training)
    tensors = [
        torch.tensor(x, dtype=dtype, requires_grad=case.training) for x in case.inputs().values()
    ]
    if not case.training:
        return functools.partial(function, *tensors)
    cotangents = [torch.tensor(x, dtype=dtype) for x in case.cotangents()]

    def step():
        outputs = as_list(function(*tensors))
        return *outputs, *torch.autograd.grad(outputs, tensors, cotangents)

    return step


def torch_eager(case):
    import torch

    return torch_call(case, functools.partial(case.program.torch, torch.nn.functional))


def torch_compile(case):
    import torch

    torch.compiler.reset()
    function = functools.partial(case.program.torch, torch.nn.functional)
    return torch_call(case, torch.compile(function, dynamic=False))


def jax_jit(case):
    import jax

    def forward(*arrays):  # like the others, it takes half precision's statistics in float32
        results = case.program.textbook(jax.numpy, *(x.astype("float32") for x in arrays))
        return [y.astype(case.dtype) for y in as_list(results)]

    def step(inputs, cotangents):
        outputs, pull_back = jax.vjp(forward, *inputs)
        return *outputs, *pull_back(cotangents)

    arrays = jax.device_put(list(case.inputs().values()))
    arguments = (arrays, jax.device_put(case.cotangents())) if case.training else arrays
    compiled = jax.jit(step if case.training else forward)
    return lambda: jax.block_until_ready(compiled(*arguments))


def onnx_runtime(case):
    import onnxruntime

    from onnx_models import model_of

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model_of(case).SerializeToString(), options)
    return functools.partial(session.run, None, case.inputs())


def plain_copy(case):
    """The limit on one core: read the large inputs once, and write fresh outputs."""
    large = [x for x in case.inputs().values() if x.shape == case.shape]
    return lambda: [x.copy() for x in large]


def reference(case):
    """The textbook formula in float64, with torch's gradients."""
    if not case.training:
        return case.program.textbook(np, *(x.astype(np.float64) for x in case.inputs().values()))
    import torch

    return torch_call(case, functools.partial(case.program.textbook, torch), torch.float64)()


CONTESTANTS = {
    "textbook": textbook,
    "torch": torch_eager,
    "kernel": kernel,
    "direct": functools.partial(direct, target="numpy"),
    "native": functools.partial(kernel, target="native"),
    "native pair": functools.partial(saved_pair, target="native"),
    "plain call": direct,
    "oneDNN": onednn.prepared,
    "torch.compile": torch_compile,
    "JAX": jax_jit,
    "onnxruntime": onnx_runtime,
    "copy": plain_copy,
    "saved pair": saved_pair,
}
