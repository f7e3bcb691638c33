"""The memory that holds learned tensors. Several graphs may share it, as when one model is a block of another."""

import weakref
from typing import NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from tipe.support import memory


class Storage:
    """A flat float32 buffer of weights, which keeps count of the changes to them.

    Whatever is derived from the weights, such as a convolution with its BatchNorm folded in, is made again when one of
    the two counts has risen.

    Attributes:
        values: The buffer, which starts as zeros.
        update_count: How often tipe itself has changed the weights.
    """

    def __init__(self, floats: int) -> None:
        """Allocate a buffer of that many `floats`."""
        self.values = memory.zeros(floats)
        self.update_count = 0
        self._edit_count = 0
        self._checksum: int | None = None
        self._lent: weakref.ref[np.ndarray] | None = None

    def lend(self) -> np.ndarray:
        """Return the buffer as an array that a user may write to. It is watched while it or any view of it is alive."""
        values = self._lent() if self._lent else None
        if values is None:
            # Going through a memoryview makes this array the base of its views, so that they keep it alive.
            values = np.asarray(self.values.data)
            self._lent = weakref.ref(values)
        return values

    def count_user_edits(self) -> int:
        """Return a count that rises when a user has written to the array that `lend` handed out.

        A write is detected by a checksum of the weights. It is computed on each call while that array is alive, and on
        the first call after its death.
        """
        if self._lent:
            if self._lent() is None:  # the user has dropped every view
                self._lent = None
            checksum = zlib_ng.crc32(self.values.data)
            if checksum != self._checksum:
                self._checksum = checksum
                self._edit_count += 1
        return self._edit_count

    def note_update(self) -> None:
        """Record that tipe itself has changed the weights, as an optimiser's step does."""
        self.update_count += 1
        self._checksum = None  # it was that of the old weights


class Place(NamedTuple):
    """Where a learned tensor lies: from `start` up to `stop` in a `storage`, with its padding to whole cache lines.

    Two tensors at the same place are one set of weights, whatever their names.
    """

    storage: Storage
    start: int
    stop: int

    @property
    def values(self) -> np.ndarray:
        """A flat, writable view of the tensor and its padding."""
        return self.storage.values[self.start : self.stop]
