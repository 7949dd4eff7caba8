"""Arrays that wait on disk, since activations and a language model's outputs soon outgrow the model itself."""

import os
import tempfile
import weakref

import numpy as np

from qdqtool.numerics.formats import Array


class Scratch:
    """A temporary file of arrays, which goes when this object does."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @property
    def size_bytes(self) -> int:
        return self._file.seek(0, os.SEEK_END)

    def put(self, array: Array) -> int:
        """Returns the place to `get` it from."""
        place = self._file.seek(0, os.SEEK_END)
        np.save(self._file, array, allow_pickle=False)
        return place

    def get(self, place: int) -> Array:
        self._file.seek(place)
        return np.asarray(np.load(self._file, allow_pickle=False))
