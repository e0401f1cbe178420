"""Work with Dask, ONNX and PyTorch. Each is imported only when it is used."""

from typing import Any

from normc.jit.jitted import LAZY_CALLS, Jitted


def _call_on_dask(jitted: Jitted, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from normc.interop.dask import call_lazily

    return call_lazily(jitted, args, kwargs)


LAZY_CALLS["dask.array"] = _call_on_dask
