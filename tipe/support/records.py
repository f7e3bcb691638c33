"""Checks values against their type annotations, whether they come from a user's code or from a file's JSON."""

import dataclasses
import inspect
import os
import re
import typing
from typing import Any, ClassVar

import msgspec
import numpy as np

from tipe.errors import ArgumentError

LARGEST_INT = 2**63 - 1
LARGEST_FLOAT = float(np.finfo(np.float32).max)


def adds_fields(cls: type) -> bool:
    """Return whether a dataclass's subclass declares fields of its own.

    Only such a subclass needs `@dataclass` applied again. That takes half a millisecond a class, so skipping the others
    speeds up the import of tipe.
    """
    return any(ClassVar not in (hint, typing.get_origin(hint)) for hint in inspect.get_annotations(cls).values())


def conform(record: Any) -> None:
    """Convert each field of a frozen dataclass, in place, to the plain Python type that it is annotated with.

    Raises:
        ArgumentError: A field's value is not of its type.
    """
    for field in dataclasses.fields(record):
        conform_field(record, field.name)


def conform_field(record: Any, name: str) -> None:
    """Convert one field of a frozen dataclass, in place, to its annotated type; or raise ArgumentError."""
    value = getattr(record, name)
    annotation = record.__dataclass_fields__[name].type
    try:
        object.__setattr__(record, name, convert(value, annotation))
    except TypeError:
        # Show the type without "<class '...'>" and without module prefixes.
        expected = re.sub(r"<class '|'>|(\w+\.)+(?=\w)", "", str(annotation))
        raise ArgumentError(f"{name} must be a valid {expected}, not {value!r:.80}") from None


def convert(value: object, annotation: Any) -> Any:
    """Return `value` as the type `annotation`. NumPy's numbers and arrays become Python's.

    Raises:
        TypeError: The value is of another type, or holds a number that would not fit a kernel's argument.
    """
    try:
        converted = msgspec.convert(as_builtins(value), annotation)
    except msgspec.ValidationError as error:
        raise TypeError(str(error)) from None
    if not fits_a_kernel(converted):
        raise TypeError(f"{value!r:.80} is too large, or is not a number")
    return converted


def as_builtins(value: object) -> object:
    """Return `value` with NumPy's types and paths replaced by Python's own, at any depth of lists."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, tuple | list):
        return [as_builtins(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def fits_a_kernel(value: object) -> bool:
    """Return whether every number in a value is a finite float32 or an int64.

    Those are the types in which compiled kernels take their arguments. Only tuples are searched for more numbers.
    """
    if isinstance(value, tuple):
        return all(map(fits_a_kernel, value))
    if isinstance(value, int):
        return abs(value) <= LARGEST_INT
    return not isinstance(value, float) or abs(value) <= LARGEST_FLOAT
