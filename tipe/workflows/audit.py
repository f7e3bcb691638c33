"""What is wrong with the data itself: labels that look wrong, and test pictures that were trained on."""

from pathlib import Path

import numpy as np

from tipe.dataset import Dataset
from tipe.dataset.arrays import as_floats
from tipe.graph.preparation import SMALLEST_PHOTO
from tipe.ops.loss import dense_targets
from tipe.support.files import replacing
from tipe.support.text import csv_text

RIDGE = 3.0  # of the linear model that judges labels, in units of a mean feature's sum of squares
SUSPICIOUS = 0.35  # by which another class's score must pass the label's own; scores are about 0 to 1
THUMBNAIL = 16  # pixels
ALIKE = 0.96  # between thumbnails: resized and re-saved photos stayed above 0.97, and other shots below 0.91
MOST_PAIRS = 10**9  # of thumbnails to compare, in a few seconds; past that only exact copies are found
BLOCK = 64


def write_suspects(path: Path, train: Dataset, features: np.ndarray) -> None:
    classes = train.classes or range(int(train.labels.max()) + 1)
    found = suspect_labels(features, train.labels, len(classes))
    rows = [[name_of(train, row), classes[train.labels[row]], classes[other], round(by, 2)] for row, other, by in found]
    write_findings(path, ["picture", "label", "looks_like", "margin"], rows)


def write_shared(path: Path, train: Dataset, test: Dataset) -> None:
    rows = [[name_of(test, row), name_of(train, other)] for row, other in shared_pictures(train, test)]
    write_findings(path, ["test", "train"], rows)


def write_findings(path: Path, heading: list[str], rows: list[list[object]]) -> None:
    if rows:
        with replacing(path) as file:
            file.write(csv_text([heading, *rows]).encode(errors="backslashreplace"))


def name_of(data: Dataset, row: int) -> object:
    return data.files[row] if data.files else row


def suspect_labels(features: np.ndarray, labels: np.ndarray, classes: int) -> list[tuple[int, int, float]]:
    """(row, the class that it looks like, by what margin), the clearest first.

    Each picture is judged by a ridge regression on the embeddings of all the others, which has a closed form.
    """
    x, y = features - features.mean(axis=0, dtype=np.float64), dense_targets(labels, classes).astype(np.float64)
    gram = x.T @ x
    solved = np.linalg.solve(gram + (RIDGE * np.trace(gram) / len(gram) + 1e-9) * np.eye(len(gram)), x.T)
    leverage = (np.einsum("nd,dn->n", x, solved) + 1 / len(x)).clip(max=1 - 1e-6)
    scores = y - (y - y.mean(axis=0) - x @ (solved @ y)) / (1 - leverage[:, None])
    margins = scores.max(axis=1) - scores[np.arange(len(x)), labels]
    rows = [row for row in np.argsort(-margins, kind="stable").tolist() if margins[row] > SUSPICIOUS]
    return [(row, int(scores[row].argmax()), float(margins[row])) for row in rows]


def shared_pictures(train: Dataset, test: Dataset) -> list[tuple[int, int]]:
    """(test row, training row) of each picture that is in both, as it is or re-saved or resized."""
    pairs: dict[int, int] = {}
    are_photos = min(train.shape[1:]) >= SMALLEST_PHOTO and train.task != "segment"  # digits all look alike
    if len(train) * len(test) <= MOST_PAIRS and are_photos:
        known, wanted = thumbnails(train), thumbnails(test)
        for start in range(0, len(test), BLOCK):
            likeness = wanted[start : start + BLOCK] @ known.T
            pairs |= {start + i: int(row.argmax()) for i, row in enumerate(likeness) if row.max() > ALIKE}
    if train._keys is not None and test._keys is not None:
        places = {key: row for row, key in enumerate(train._keys.tolist())}
        same = [(row, places[key]) for row, key in enumerate(test._keys.tolist()) if key in places]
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
