"""Find the user's line behind an op or an error."""

import linecache
import sys
import traceback
from types import FrameType

from normc_ir.core.errors import NormcError

OWN_PACKAGES = ("normc", "normc_ir", "normc_codegen")
_LIBRARIES = (*OWN_PACKAGES, "numpy", "attr", "functools", "contextlib", "runpy")
_MARK = "\n  at "


def is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def user_frame() -> FrameType | None:
    """The innermost running frame that is neither normc's nor NumPy's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(frame.f_globals.get("__name__")):
        # What called the command line is only its launcher.
        frame = None if frame.f_globals["__name__"] == "normc.cli" else frame.f_back
    return frame


def located(error: NormcError) -> NormcError:
    """`error`, with the user's source line added to its message."""
    places = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not is_library(frame.f_globals.get("__name__"))
    ]
    if not places and (frame := user_frame()):
        places = [(frame, frame.f_lineno)]
    if places and _MARK not in str(error):
        frame, line = places[-1]
        file = frame.f_code.co_filename
        source = linecache.getline(file, line, frame.f_globals).strip()
        place = f"{file}:{line}: {source}" if source else f"{file}:{line}"
        error.args = (f"{error.args[0]}{_MARK}{place}", *error.args[1:])
    return error
