"""Make one op from a function on arrays and its traced version."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from normc.tracing.tensor import IMPLEMENTATIONS, Symbolic, refused

Function = Callable[..., Any]


def bind(eager: Function, *aliases: Function) -> Callable[[Function], Function]:
    """Join a function on arrays and its traced version into one op.

    NumPy hands calls of `eager` and its aliases to the traced version too, so plain NumPy code
    traces unchanged.
    """

    def decorate(traced: Function) -> Function:
        signature = inspect.signature(traced)

        def record(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("out", 0) is None:
                del kwargs["out"]
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                raise refused(f"{eager.__name__} in a traced program: {error}") from None
            return traced(*args, **kwargs)

        @functools.wraps(traced)
        def op(*args: Any, **kwargs: Any) -> Any:
            is_traced = any(isinstance(value, Symbolic) for value in (*args, *kwargs.values()))
            return (record if is_traced else eager)(*args, **kwargs)

        op.__name__ = op.__qualname__ = eager.__name__.lstrip("_")
        op.__doc__ = traced.__doc__ or f"`numpy.{op.__name__}`, for arrays and traced tensors."
        IMPLEMENTATIONS.update(dict.fromkeys((eager, *aliases), record))
        return op

    return decorate
