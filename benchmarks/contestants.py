"""Each contestant turns a case into a call without arguments, after any set-up and conversion."""

import functools
import inspect
import os

import numpy as np

import normc as nc


def cores():
    return len(os.sched_getaffinity(0))


def textbook(case):
    return functools.partial(case.program.textbook, np, *case.inputs().values())


def kernel(case, target="numpy"):
    return functools.partial(nc.compile(case.graph(), target), *case.inputs().values())


def direct(case, target="numpy"):
    """A built-in called on arrays, or a user's function under nc.jit."""
    function = case.program.function
    if target != "numpy" or inspect.isfunction(function):
        function = nc.jit(function, target=target)
    call = inspect.signature(function).bind(**case.inputs(), **case.program.options)
    return functools.partial(function, *call.args, **call.kwargs)


def _torch_inputs(case):
    import torch

    torch.set_num_threads(cores())
    return torch, [torch.from_numpy(x) for x in case.inputs().values()]


def torch_eager(case):
    torch, tensors = _torch_inputs(case)
    torch.set_grad_enabled(False)
    return functools.partial(case.program.torch, torch.nn.functional, *tensors)


CONTESTANTS = {
    "textbook": textbook,
    "torch": torch_eager,
    "kernel": kernel,
    "direct": direct,
}
