"""Write files whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary path that takes the place of `path` if the block succeeds."""
    if os.path.exists(path) and not os.path.isfile(path):
        yield Path(path)  # a device or a pipe, which must not be replaced
        return
    with suppress(FileNotFoundError):
        os.stat(path)  # which reports a loop of links as the system does
    target = Path(path).resolve()
    temporary = target.with_name(f".{os.urandom(6).hex()}.{target.name[-100:]}")
    try:
        temporary.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        if target.exists():
            shutil.copymode(target, temporary)
        yield temporary
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="\n")
