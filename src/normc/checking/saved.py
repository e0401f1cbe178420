"""Load the kernel from a saved file, which its owner may have edited."""

import os
import runpy
import traceback
from collections.abc import Callable
from typing import Any

from normc_ir.core.errors import ArgumentError


def load_function(path: str, name: str) -> Callable[..., Any]:
    """Run the file as an import would, and return its function `name`."""
    if not os.path.isfile(path):
        raise ArgumentError(f"check: expected a saved kernel, got {path!r}, which is no file")
    try:
        namespace = runpy.run_path(path, run_name="<saved kernel>")
    except (Exception, SystemExit) as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
        place = f"{path}:{lines[-1]}" if lines else path
        raise ArgumentError(
            f"check: cannot load {place}: {type(error).__name__}: {error}"
        ) from None
    function: Callable[..., Any] | None = namespace.get(name)
    if not callable(function):
        raise ArgumentError(f"check: {path} must define the function {name}, and does not")
    return function
