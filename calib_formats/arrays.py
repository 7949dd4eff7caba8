"""NPY and NPZ files, read a part at a time and never unpickled."""

import io
import math
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from calib_formats import limits
from calib_formats.errors import DataError
from calib_formats.folders import is_hidden
from calib_formats.records import LazyArray, check_fits_in_memory

UNNAMED = "arr_0"
"""What `np.savez(file, x)` calls its array. The array of an NPY file gets the same name."""

_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_OTHER_FILES = (
    (b"version https://git-lfs", "is a Git LFS pointer. Fetch the real file with `git lfs pull`."),
    (b"\x80", "is a pickle, which is never loaded because it can run code. Save the arrays with np.savez."),
    (b"", "is neither an NPZ nor an NPY file. Save the arrays with np.savez(file, input_name=array)."),
)
_DAMAGE = (
    *(OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error),  # from the archive
    *(ValueError, TypeError, IndexError, OverflowError, SyntaxError, tokenize.TokenError),  # from an array's header
)
_OPEN_STREAMS = 64


def is_array_file(path: Path) -> bool:
    """Whether it starts as an NPY or NPZ file. A pipe is not looked into, which would take its first bytes away."""
    return path.is_file() and _first_bytes(path).startswith((npy.MAGIC_PREFIX, *_ZIP_MAGIC))


def decode_array(content: bytes, where: str) -> np.ndarray:
    """The array that the bytes of an NPY file hold."""
    with _reading(where):
        shape, fortran, dtype = read_header(stream := io.BytesIO(content), len(content), where)
        flat = np.frombuffer(content, dtype, math.prod(shape), stream.tell())
        return flat.reshape(shape, order="F" if fortran else "C")


def load_arrays(path: Path, max_bytes: int = limits.BATCH_BYTES) -> dict[str, np.ndarray]:
    """All the arrays of a file, in memory."""
    with ArrayFiles() as files:
        arrays = files.arrays(path)
        if (size := sum(array.nbytes for array in arrays.values())) > max_bytes:
            raise DataError(f"{path} holds {size:,} bytes of arrays, and the limit is {max_bytes:,}.")
        return {name: array.read().copy() for name, array in arrays.items()}


class ArrayFiles(ExitStack):
    """Opens arrays lazily. Half-read ones stay open, since a compressed one can only be read from its start."""

    def __init__(self) -> None:
        super().__init__()
        self._streams: dict[tuple[Path, str | None], tuple[IO[bytes], ExitStack]] = {}
        self.callback(self._close_streams)

    def arrays(self, path: Path) -> dict[str, LazyArray]:
        """The arrays of an NPZ or NPY file. Only their headers are read."""
        start = _first_bytes(path)
        with _reading(str(path)):
            if start.startswith(npy.MAGIC_PREFIX):
                with path.open("rb") as stream:
                    return {UNNAMED: self._describe(path, None, stream, path.stat().st_size)}
            if start.startswith(_ZIP_MAGIC):
                return dict(self._members(path))
        what = next(text for magic, text in _OTHER_FILES if start.startswith(magic)) if start else "is empty."
        raise DataError(f"{path} {what}")

    def _members(self, path: Path) -> Iterator[tuple[str, LazyArray]]:
        with zipfile.ZipFile(path) as archive:
            members = [one for one in archive.infolist() if not one.is_dir() and not _is_litter(one.filename)]
            _check_archive(path, members)
            for member in members:
                with archive.open(member) as stream:
                    array = self._describe(path, member.filename, stream, member.file_size)
                yield member.filename.removesuffix(".npy"), array

    def _describe(self, path: Path, member: str | None, stream: IO[bytes], size: int) -> LazyArray:
        where = f'{path}: array "{member.removesuffix(".npy")}"' if member else str(path)
        shape, fortran, dtype = read_header(stream, size, where)
        offset, count = stream.tell(), math.prod(shape)

        def read(start: int, stop: int) -> np.ndarray:
            check_fits_in_memory((stop - start) * dtype.itemsize, where)
            with _reading(where):
                opened = self._stream(path, member)
                opened.seek(offset + start * dtype.itemsize)
                part = np.frombuffer(opened.read((stop - start) * dtype.itemsize), dtype, stop - start)
            if stop == count:
                self._streams.pop((path, member))[1].close()
            return part

        if not fortran:
            return LazyArray(shape, dtype, read)
        whole = cache(lambda: read(0, count).reshape(shape, order="F").reshape(-1))  # its samples are interleaved
        return LazyArray(shape, dtype, lambda start, stop: whole()[start:stop])

    def _stream(self, path: Path, member: str | None) -> IO[bytes]:
        if (path, member) not in self._streams:
            if len(self._streams) == _OPEN_STREAMS:
                self._streams.pop(next(iter(self._streams)))[1].close()
            with ExitStack() as stack:
                stream: IO[bytes] = stack.enter_context(path.open("rb"))
                if member:  # an archive each: some Python versions mix up seeks in members that share one
                    stream = stack.enter_context(stack.enter_context(zipfile.ZipFile(stream)).open(member))
                self._streams[path, member] = stream, stack.pop_all()
        return self._streams[path, member][0]

    def _close_streams(self) -> None:
        while self._streams:
            self._streams.popitem()[1][1].close()


def read_header(stream: IO[bytes], size: int, where: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, Fortran order and type of the array in an NPY stream, whose `size` bytes must hold it."""
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy remarks on headers that Python 2 wrote
        shape, fortran, dtype = read(stream)
    if dtype.hasobject:
        raise DataError(
            f"{where} holds pickled Python objects, which are never loaded because they can run code. "
            "Save plain arrays, one for each input; samples of different shapes go in separate files."
        )
    if min(shape, default=0) < 0 or len(shape) > 32 or not dtype.itemsize or dtype.shape:
        raise ValueError(f"no array has shape {shape} and type {dtype}")
    if math.prod(size or 1 for size in shape) * dtype.itemsize >= 1 << 62:
        raise ValueError(f"no array has shape {shape}")
    if (needed := math.prod(shape) * dtype.itemsize) > (found := size - stream.tell()):
        raise DataError(f"{where} is cut short: shape {shape} takes {needed:,} bytes, and it has {found:,}.")
    return tuple(map(int, shape)), fortran, dtype


def expands_too_far(path: Path, unpacked: int) -> bool:
    """Whether an archive that unpacks to so many bytes is past the limit for its size."""
    return unpacked > max(limits.EXPANSION_FROM_BYTES, limits.EXPANSION * path.stat().st_size)


def _check_archive(path: Path, members: list[zipfile.ZipInfo]) -> None:
    if any(one.filename.endswith(".pkl") for one in members):
        raise DataError(
            f"{path} is a PyTorch file, whose pickle is never loaded because it can run code. "
            "Save the tensors with np.savez(file, input_name=tensor.numpy())."
        )
    if other := next((one.filename for one in members if not one.filename.endswith(".npy")), None):
        raise DataError(f'{path} is a ZIP archive with "{other}" in it. Expected only NPY arrays; unpack it first.')
    if any(one.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for one in members):
        # Python unpacks the other methods without a bound, whatever size the archive declares.
        raise DataError(f"{path} is compressed in a way that NumPy never writes. Save it with np.savez_compressed.")
    if len(members) > limits.ARRAYS_IN_FILE:
        raise DataError(f"{path} holds {len(members):,} arrays, and the limit is {limits.ARRAYS_IN_FILE:,}.")
    unpacked = sum(one.file_size for one in members)
    if expands_too_far(path, unpacked):
        raise DataError(
            f"{path} would unpack to {unpacked:,} bytes, past the limit of {limits.EXPANSION} times its size. "
            "If it is real data, save it uncompressed with np.savez."
        )


def _is_litter(member: str) -> bool:
    """Whether macOS added this to an archive. An array's name may start with a dot, since an input's may."""
    return member.startswith("__MACOSX/") or (is_hidden(Path(member).name) and not member.endswith(".npy"))


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(32)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None


@contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except _DAMAGE as error:
        raise DataError(f"{where} is damaged or cut short ({str(error)[:100]}). Save or copy it again.") from None
