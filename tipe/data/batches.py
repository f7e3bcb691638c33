"""Gives an epoch's batches, from arrays, from a PyTorch-style Dataset, or from anything that yields them itself.

To *unpack* a batch is to turn what the user gave, such as `((images, table), labels)`, into a flat list of arrays.
"""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
from zlib_ng import zlib_ng

from tipe.data.arrays import as_array, names_in, without_torch
from tipe.data.dataset import FINGERPRINT_BLOCK, Dataset
from tipe.data.splitting import shuffled
from tipe.errors import DataError
from tipe.support.chunks import ceil_div

Arrays = list[np.ndarray]
Unpacker = Callable[[Any], Arrays]


class NumberedBatch(NamedTuple):
    """A batch's `content`, with its `number` in the epoch and its samples' numbers, `rows`, for error messages."""

    number: int
    rows: np.ndarray
    content: Any


class Batches:
    """A source of batches, which can give an epoch from any place in it.

    Attributes:
        size: The number of samples in an epoch, if it is known.
        classes: The names of the classes, if the source has them.
    """

    size: int | None = None
    classes: tuple[str, ...] | None = None

    def count(self, batch_size: int) -> int | None:
        """Return the number of batches in an epoch, if it is known."""
        raise NotImplementedError

    def epoch(self, number: int, position: int, batch_size: int, seed: int | None) -> Iterator[NumberedBatch]:
        """Yield the batches of an epoch, after its first `position` samples.

        Args:
            number: The epoch, counted from 0.
            position: How many of its samples are done already.
            batch_size: The size of a batch, unless the source makes its own batches.
            seed: Decides the order of the samples, unless the source does. None keeps them in order.
        """
        raise NotImplementedError

    def first(self) -> Arrays:
        """Return a batch from the start of the data, to see its shapes and its labels."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """Return a text by which resuming can tell whether the data is still the same, as far as that can be known."""
        raise NotImplementedError


class IndexedBatches(Batches):
    """Samples that can be read by their numbers, in any order. A subclass says how."""

    size: int
    LOOKED_AT = 256  # samples in the batch that `first` gives

    def read(self, rows: np.ndarray, epoch: int) -> Any:
        """Return the batch of the samples at `rows`, in the epoch of that number."""
        raise NotImplementedError

    def count(self, batch_size: int) -> int:
        """Return the number of batches in an epoch, the last of which may be smaller."""
        return ceil_div(self.size, batch_size)

    def epoch(self, number: int, position: int, batch_size: int, seed: int | None) -> Iterator[NumberedBatch]:
        """Yield the batches of an epoch after its first `position` samples, which are shuffled if there is a `seed`."""
        order = np.arange(self.size) if seed is None else shuffled(self.size, seed, number)
        for start in range(position, self.size, batch_size):
            rows = order[start : start + batch_size]
            yield NumberedBatch(start // batch_size, rows, self.read(rows, number))

    def first(self) -> Arrays:
        """Return the first samples as a batch."""
        return self.read(np.arange(min(self.size, self.LOOKED_AT)), 0)


class ArrayBatches(IndexedBatches):
    """Arrays with a row for each sample. They are never copied whole, so they may be memory-mapped."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.size = len(arrays[0])

    def read(self, rows: np.ndarray, epoch: int) -> Arrays:
        """Return those rows of each array."""
        return [array[rows] for array in self.arrays]

    def first(self) -> Arrays:
        """Return the whole arrays, which takes no copy."""
        return self.arrays

    def fingerprint(self) -> str:
        """Return the arrays' shapes and a checksum of their values."""
        checksum = 0
        for array in self.arrays:
            step = max(1, FINGERPRINT_BLOCK // max(1, array[0].size))
            for start in range(0, self.size, step):
                checksum = zlib_ng.crc32(np.ascontiguousarray(array[start : start + step]).data, checksum)
        shapes = " and ".join(str(array.shape[1:]) for array in self.arrays)
        return f"{self.size} samples of shape {shapes}, checksum {checksum:08x}"


class DatasetBatches(IndexedBatches):
    """The images of a `Dataset`, with its labels unless it is told to leave those out."""

    def __init__(self, data: Dataset, with_labels: bool = True) -> None:
        self.data = data
        self.with_labels = with_labels
        self.size = len(data)
        self.classes = data.classes

    def read(self, rows: np.ndarray, epoch: int) -> Arrays:
        """Return the images at those rows, and perhaps their labels."""
        images = self.data.read(rows)
        return [images, self.data.labels[rows]] if self.with_labels else [images]

    def fingerprint(self) -> str:
        """Return the data set's own fingerprint."""
        return self.data.fingerprint()


class ItemBatches(IndexedBatches):
    """A PyTorch-style Dataset. Each item is read anew whenever it is needed, so its random transforms stay random."""

    LOOKED_AT = 64

    def __init__(self, items: Any, what: str) -> None:
        """Keep the `items`, which errors call `what`."""
        self.items = items
        self.what = what
        self.size = len(items)
        classes = getattr(items, "classes", None)
        self.classes = names_in("classes", classes) if isinstance(classes, list | tuple) else None

    def read(self, rows: np.ndarray, epoch: int) -> Arrays:
        """Read the items at those rows, and stack each of their parts into an array."""
        samples = [parts_of_item(self.items[row]) for row in rows.tolist()]
        if len({len(parts) for parts in samples}) > 1:
            raise DataError(f"the items of {self.what} do not all have the same number of parts")
        columns = enumerate(zip(*samples, strict=True), 1)
        return [as_array(column, f"parts number {number} of the items of {self.what}") for number, column in columns]

    def fingerprint(self) -> str:
        """Return only the number of items, since their values may be random."""
        return f"{self.size} items"


def parts_of_item(item: Any) -> list[np.ndarray]:
    """Return one item of a PyTorch-style Dataset as a flat list of arrays. A Pillow image gets its channels first."""
    if isinstance(item, Mapping):
        raise DataError(f"an item must be a tuple of arrays and numbers, but is a dict of {list(item)!r:.80}")
    is_list_of_parts = isinstance(item, list) and any(map(is_array_or_image, item))
    if isinstance(item, tuple) or is_list_of_parts:
        return [array for part in item for array in parts_of_item(part)]
    if hasattr(item, "getbands"):
        return [np.atleast_3d(np.asarray(item)).transpose(2, 0, 1)]
    return [as_array([without_torch(item)], "parts of an item")[0, ...]]


def is_array_or_image(value: object) -> bool:
    """Return whether a value is a Pillow image, or an array or a tensor of more than a lone number."""
    return bool(getattr(value, "ndim", 0)) or hasattr(value, "getbands")


class StreamedBatches(Batches):
    """Batches that the user's code makes, such as a DataLoader or a generator function. One is held at a time."""

    def __init__(self, source: Any, unpack: Unpacker, what: str) -> None:
        """Keep a `source`: an iterable, or a function that returns one and may take the epoch's number."""
        self.source = source
        self.unpack = unpack
        self.what = what
        self._looked_at: Iterator[Any] | None = None  # an iterator's batches, with the one that `first` took put back

    def count(self, batch_size: int) -> int | None:
        """Return the source's length, if it has one."""
        try:
            return len(self.source)
        except TypeError:  # a DataLoader has `__len__` even where its data has no length
            return None

    def _start(self, number: int) -> Iterator[Any]:
        """Return an iterator over the batches of the epoch of that number, counted from 0."""
        if isinstance(self.source, Iterable):
            return self._looked_at or iter(self.source)
        signature = inspect.signature(self.source)
        takes_epoch = any(parameter.default is parameter.empty for parameter in signature.parameters.values())
        if takes_epoch:
            try:
                signature.bind(number)
            except TypeError:
                raise DataError(
                    f"{self.what} is a function of {signature}, but it can be given only the epoch's number"
                ) from None
        batches = self.source(number + 1) if takes_epoch else self.source()
        if not isinstance(batches, Iterable) or isinstance(batches, tuple | np.ndarray):
            raise DataError(f"{self.what} is a function, which must yield batches, but it returned {batches!r:.80}")
        return iter(batches)

    def epoch(self, number: int, position: int, batch_size: int, seed: int | None) -> Iterator[NumberedBatch]:
        """Yield the source's batches. Those of the first `position` samples are made too, but are passed over."""
        done = 0
        for index, batch in enumerate(self._start(number)):
            arrays = self.unpack(batch)
            start = done
            done += len(arrays[0])
            if done > max(position, start):  # an empty batch is passed over too
                yield NumberedBatch(index, np.arange(start, done), arrays)
        if not done:
            raise self._empty()

    def _empty(self) -> DataError:
        """Return the error for a source that gave no batch."""
        if isinstance(self.source, Iterator):
            return DataError(f"{self.what} is an iterator that is used up; give the function that makes it instead")
        return DataError(f"{self.what} gave no batches")

    def first(self) -> Arrays:
        """Return the first batch of the first epoch. An iterator, which cannot start again, gives it once more."""
        batches = self._start(0)
        batch = next(batches, None)
        if batch is None:
            raise self._empty()
        if isinstance(self.source, Iterator):
            self._looked_at = itertools.chain([batch], batches)
        return self.unpack(batch)

    def fingerprint(self) -> str:
        """Return a text that is the same for any stream, since one cannot be known without reading it."""
        return "a stream of batches"


def is_list_of_batches(data: object) -> bool:
    """Return whether data is a list such as `[(images, labels), ...]`, and not the two halves of `[images, labels]`."""

    def is_batch(item: object) -> bool:
        return isinstance(item, tuple | list) and all(getattr(part, "ndim", 0) or is_batch(part) for part in item)

    return isinstance(data, list) and all(map(is_batch, data))


def is_list_of_samples(data: object) -> bool:
    """Return whether data is a list such as `[(image, 3), ...]`, whose lone numbers cannot be batches."""

    def is_sample(item: object) -> bool:
        return isinstance(item, tuple) and any(map(is_array_or_image, item)) and any(map(np.isscalar, item))

    return isinstance(data, list) and bool(data) and all(map(is_sample, data))


def batches_of(data: Any, unpack: Unpacker, what: str) -> Batches:
    """Return a user's data as a source of batches, or raise a DataError that calls it `what`."""
    batches: Batches
    if isinstance(data, Dataset):
        batches = DatasetBatches(data)
    elif is_list_of_samples(data):
        batches = ItemBatches(data, what)
    elif hasattr(data, "ndim") or (isinstance(data, tuple | list) and not is_list_of_batches(data)):
        batches = ArrayBatches(unpack(data))
    elif isinstance(data, Iterable) and not isinstance(data, str | bytes | Mapping):
        batches = StreamedBatches(data, unpack, what)
    elif isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, str | bytes | Mapping):
        batches = ItemBatches(data, what)
    elif callable(data) and not isinstance(data, type):
        batches = StreamedBatches(data, unpack, what)
    else:
        hint = "; pass its .train or .test" if hasattr(data, "train") else ""
        raise DataError(
            f"{what} must be a Dataset, arrays, or something that gives batches, not {type(data).__name__}{hint}"
        )
    if batches.size == 0:
        raise DataError(f"{what} is empty")
    return batches


def unpack_arrays(batch: Any) -> Arrays:
    """Return a batch as a flat list of arrays, each with a row for every sample. One array alone is a batch too."""
    if isinstance(batch, Mapping):
        raise DataError(f"a batch must be a tuple of arrays, but is a dict of {list(batch)!r:.80}")
    parts: list[object] = []
    for part in batch if isinstance(batch, tuple | list) else [batch]:
        is_group = isinstance(part, tuple | list) and part and all(getattr(item, "ndim", 0) for item in part)
        parts += part if is_group else [part]
    return checked_arrays(parts)


def checked_arrays(parts: Iterable[object]) -> Arrays:
    """Return the parts of a batch as arrays of numbers, after checking that they have the same number of samples."""
    arrays = [as_array(part, f"values of a batch's array number {number}") for number, part in enumerate(parts, 1)]
    counts = [len(array) for array in arrays]
    if len(set(counts)) != 1:
        raise DataError(f"a batch must have arrays of one length, but has the lengths {counts!r:.80}")
    return arrays
