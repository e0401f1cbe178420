"""Read and write .npy and .npz files, never with pickle."""

import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from normc.files import replacing
from normc_ir.core.errors import ArgumentError
from normc_ir.core.types import Array, bf16

# Besides damage, zipfile has no password (RuntimeError) and lacks some kinds of compression.
_UNREADABLE = (
    *(ValueError, OverflowError, EOFError, SyntaxError, tokenize.TokenError),
    *(zipfile.BadZipFile, zlib.error, RuntimeError),
)


def is_array_file(text: str) -> bool:
    return text.lower().endswith((".npy", ".npz")) or ".npz:" in text.lower()


def read_arrays(path: str) -> dict[str, Array]:
    """The arrays of a file by name; the one array of a .npy file goes by the file's name."""
    try:
        if path.lower().endswith(".npy"):
            return {Path(path).stem: np.asarray(np.lib.format.open_memmap(path, mode="r"))}
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    except _UNREADABLE as error:
        raise ArgumentError(f"{path} is not a {path[-4:]} file of numbers: {error}") from None


def path_and_key(source: str) -> tuple[str, str]:
    """Of x.npy, data.npz or data.npz:key. The key may be empty."""
    if source.lower().endswith((".npy", ".npz")):
        return source, ""
    path, _, key = source.rpartition(":")
    return path, key


def read_array(name: str, source: str) -> Array:
    """The array for the argument `name` from x.npy, data.npz or data.npz:key."""
    path, key = path_and_key(source)
    arrays = read_arrays(path)
    key = key or (next(iter(arrays)) if len(arrays) == 1 else name)
    if key not in arrays:
        raise ArgumentError(f"{name}: {path} has no array {key!r}; it has {', '.join(arrays)}")
    return arrays[key]


def check_destination(path: str, count: int) -> None:
    allowed = (".npy", ".npz") if count == 1 else (".npz",)
    if not path.lower().endswith(allowed):
        outputs = "several arrays" if count > 1 else "one array"
        raise ArgumentError(
            f"--output must end in {' or '.join(allowed)} for {outputs}, got {path}"
        )


def storable(array: Array) -> Array:
    """These formats cannot name bfloat16, so it is stored, exactly, as float32."""
    return array.astype(np.float32) if array.dtype.name == bf16.numpy_name else array


def write_arrays(path: str, arrays: dict[str, Array]) -> None:
    # np.savez takes names as keywords, where "file" and "allow_pickle" mean something else.
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, storable(array), allow_pickle=False)
