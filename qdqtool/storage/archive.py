"""NPZ files with the same bytes for the same arrays."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from calib_formats import limits
from calib_formats.arrays import expands_too_far, read_header
from qdqtool.errors import InputError
from qdqtool.numerics.formats import Array

_EARLIEST_DATE = (1980, 1, 1, 0, 0, 0)


def write_arrays(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy", _EARLIEST_DATE), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array, order="C"), allow_pickle=False)


def read_arrays(path: Path, remedy: str) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            if expands_too_far(path, sum(info.file_size for info in archive.infolist())):
                raise ValueError(f"it unpacks to over {limits.EXPANSION} times its size")
            return {name.removesuffix(".npy"): _read(archive, name) for name in archive.namelist()}
    except FileNotFoundError:
        raise InputError(f"{path}: no such file. {remedy}") from None
    except MemoryError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy's header parser each raise their own
        raise InputError(f"{path} is damaged ({error}). {remedy}") from error


def _read(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as member:
        read_header(member, archive.getinfo(name).file_size, name)  # NumPy would allocate whatever it claims
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)
