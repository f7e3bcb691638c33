"""From the labels that a source holds to class numbers, or to rows of targets."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tipe.dataset.arrays import as_array, as_float32
from tipe.errors import DataError
from tipe.ops.loss import dense_targets
from tipe.readers.parts import Part, composed, natural

FEW_VALUES = 20  # whole numbers of no more kinds than this are classes, wherever they start
MOST_UNUSED = 256  # labels are class numbers as they stand unless that would leave many classes empty


class Labelling(NamedTuple):
    """Each part's labels, and what they are."""

    labels: list[np.ndarray]
    classes: Sequence[str] | None
    task: str | None = None  # where the labels' values alone would suggest another


def labelling(parts: list[Part], task: str | None, whole_numbers: str, former: bool) -> Labelling:
    """The release of format 1 is `former`: it kept two Unicode forms of one name apart."""
    labels, classes = list(map(plain_labels, parts)), parts[0].classes
    if not former:
        labels = [np.array(list(map(composed, found))) if found.dtype.kind == "U" else found for found in labels]
    if not (classes and np.ndim(parts[0].labels) == 2):  # type: ignore[arg-type]
        return judged(parts, labels, task, whole_numbers)._replace(task=task)
    rows = [found.reshape(len(found), -1) for found in labels]  # a table's columns, which `classes` names
    if task in (None, "classify") and all(map(is_one_hot, rows)):
        return Labelling([found.argmax(axis=1) for found in rows], classes, task)
    return Labelling(
        list(map(as_float32, rows)), classes, task or ("multilabel" if rows[0].dtype.kind == "i" else "regress")
    )


def judged(parts: list[Part], labels: list[np.ndarray], task: str | None, whole_numbers: str) -> Labelling:
    """With no `task`, one whole number for each image is a class, unless the numbers look like measurements.

    `whole_numbers` is "classes" or "values" to settle that case, or "by type" to take only floats as values.
    """
    classes = parts[0].classes
    if task == "regress":
        return Labelling(
            [values_of(found, classes, part.source) for found, part in zip(labels, parts, strict=True)], None
        )
    if classes is None and task != "multilabel" and all(is_one_hot(rows) or rows.ndim == 1 for rows in labels):
        labels = [rows if rows.ndim == 1 else rows.argmax(axis=1) for rows in labels]
    if classes is None and all(map(are_whole, labels)):
        if task is None and whole_numbers != "classes" and look_measured(np.concatenate(labels)):
            if whole_numbers == "values" or any(found.dtype.kind == "f" for found in labels):
                return Labelling(list(map(as_float32, labels)), None)
            advice = "if they are measurements, use --task regress"
            warnings.warn(f"the labels are whole numbers, so they are taken as classes; {advice}", stacklevel=5)
        labels = [found.astype(np.int64) for found in labels]
    if classes is None and any(found.dtype.kind == "f" or found.ndim > 1 for found in labels):
        if task and any(found.ndim == 1 for found in labels):
            raise DataError(f"the labels in {parts[0].source} have fractions, so the task is regress, not {task}")
        return Labelling(list(map(as_float32, labels)), None)
    if classes is None:
        labels, classes = numbered(labels, are_names=parts[0].files is not None)
    if task == "multilabel":
        labels = [dense_targets(found, len(classes)) for found in labels]
    return Labelling(labels, classes)


def plain_labels(part: Part) -> np.ndarray:
    """Names or finite numbers: one for each image, or an array of them."""
    try:
        labels = np.asarray(part.labels)
    except ValueError:
        raise DataError(f"the labels in {part.source} are not all the same shape") from None
    if labels.shape[:1] != (len(part.images),):
        raise DataError(f"{part.source} has {len(part.images):,} images but {len(np.atleast_1d(labels)):,} labels")
    if labels.dtype.kind in "SU":
        return np.strings.decode(labels.ravel(), errors="replace") if labels.dtype.kind == "S" else labels.ravel()
    labels = as_array(labels, f"labels in {part.source}")
    if not np.isfinite(labels).all():
        raise DataError(f"the label of sample {np.argwhere(~np.isfinite(labels))[0, 0]} in {part.source} is not finite")
    return labels.ravel() if labels.size == len(labels) else labels


def is_one_hot(labels: np.ndarray) -> bool:
    return labels.ndim == 2 and bool(np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all())


def are_whole(labels: np.ndarray) -> bool:
    return labels.ndim == 1 and labels.dtype.kind != "U" and bool((labels == np.rint(labels)).all())


def look_measured(numbers: np.ndarray) -> bool:
    """Whether whole numbers are of many kinds, and are not simply counted up from 0 or 1 as classes are."""
    kinds = np.unique(numbers)
    return len(kinds) > FEW_VALUES and not (kinds[0] in (0, 1) and kinds[-1] < 1.1 * len(kinds))


def values_of(labels: np.ndarray, classes: Sequence[str] | None, source: object) -> np.ndarray:
    """Numbers to regress, also from names such as those of the folders 18/ and 19.5/."""
    try:
        return as_float32((labels if classes is None else np.array(classes)[labels]).astype(np.float64))
    except ValueError as error:
        raise DataError(f"regression needs numbers, but {source} has names for labels ({error})") from None


def numbered(labels: list[np.ndarray], are_names: bool) -> tuple[list[np.ndarray], Sequence[str]]:
    """Each part's class numbers, and the classes. Stored labels that can serve as class numbers stay as they are.

    Those of picture files `are_names`, as folders' are: ratings from 1 to 5 are five classes.
    """
    if not are_names and all(part.dtype.kind == "i" for part in labels):
        found = np.unique(np.concatenate(labels))
        if found[0] >= 0 and found[-1] < max(MOST_UNUSED, 2 * len(found)):
            return labels, [str(number) for number in range(found[-1] + 1)]
    names = [part.astype(str).tolist() for part in labels]
    places = {name: place for place, name in enumerate(sorted(set().union(*names), key=natural))}
    return [np.array([places[name] for name in part]) for part in names], list(places)


def warn_of_spellings(classes: Sequence[str]) -> None:
    first: dict[str, str] = {}
    for name in classes:
        if (other := first.setdefault(name.strip().casefold(), name)) != name:
            why = "differ only in case or in the space around them"
            warnings.warn(f"{other!r} and {name!r} {why}, but are kept as two classes", stacklevel=4)
