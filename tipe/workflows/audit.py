"""What is wrong with the data itself: labels that look wrong, and test pictures that were trained on."""

from pathlib import Path
from typing import Any

import numpy as np

from tipe.dataset import Dataset
from tipe.dataset.arrays import as_floats
from tipe.graph.preparation import SMALLEST_PHOTO
from tipe.support.files import replacing
from tipe.support.text import csv_text

THUMBNAIL = 16  # pixels
ALIKE = 0.96  # between thumbnails: resized and re-saved photos stayed above 0.97, and other shots below 0.91
MOST_PAIRS = 10**9  # of thumbnails to compare, in a few seconds; past that only exact copies are found
BLOCK = 64


def write_suspects(path: Path, train: Dataset, suspects: list[dict[str, Any]]) -> None:
    rows = [list((row | {"picture": name_of(train, row["picture"])}).values()) for row in suspects]
    write_findings(path, list(suspects[0]) if suspects else [], rows)


def write_shared(path: Path, train: Dataset, test: Dataset) -> None:
    rows = [[name_of(test, row), name_of(train, other)] for row, other in shared_pictures(train, test)]
    write_findings(path, ["test", "train"], rows)


def write_findings(path: Path, heading: list[str], rows: list[list[object]]) -> None:
    if rows:
        with replacing(path) as file:
            file.write(csv_text([heading, *rows]).encode(errors="backslashreplace"))


def name_of(data: Dataset, row: int) -> object:
    return data.files[row] if data.files else row


def shared_pictures(train: Dataset, test: Dataset) -> list[tuple[int, int]]:
    """(test row, training row) of each picture that is in both, as it is or re-saved or resized."""
    pairs: dict[int, int] = {}
    are_photos = min(train.shape[1:]) >= SMALLEST_PHOTO and train.is_uniform  # digits all look alike
    if len(train) * len(test) <= MOST_PAIRS and are_photos:
        known, wanted = thumbnails(train), thumbnails(test)
        for start in range(0, len(test), BLOCK):
            likeness = wanted[start : start + BLOCK] @ known.T
            pairs |= {start + i: int(row.argmax()) for i, row in enumerate(likeness) if row.max() > ALIKE}
    if train.hashes is not None and test.hashes is not None:
        places = {key: row for row, key in enumerate(train.hashes.tolist())}
        same = [(row, places[key]) for row, key in enumerate(test.hashes.tolist()) if key in places]
        pairs |= {row: place for row, place in same if np.array_equal(test.read(row), train.read(place))}
    return sorted(pairs.items())


def thumbnails(data: Dataset) -> np.ndarray:
    """Of unit length, and without their rows' and columns' means: those are the light, which many pictures share."""
    rows, columns = (np.arange(THUMBNAIL) * side // THUMBNAIL for side in data.shape[1:])
    areas, found = np.outer(*(np.diff(at, append=n) for at, n in zip((rows, columns), data.shape[1:], strict=True))), []
    for start in range(0, len(data), BLOCK):
        grey = as_floats(data.read(slice(start, start + BLOCK))[:, min(1, data.shape[0] - 1)])  # green stands for light
        small = np.add.reduceat(np.add.reduceat(grey, columns, axis=2), rows, axis=1) / areas
        small -= small.mean(axis=1, keepdims=True)
        small -= small.mean(axis=2, keepdims=True)
        found.append(small.reshape(len(small), -1).astype(np.float32))
    vectors = np.concatenate(found)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-3)
