"""Holds the fields of a frozen dataclass to their annotations, whether they come from code or from JSON."""

import contextlib
import dataclasses
import inspect
import re
import types
import typing
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np

from tipe.errors import ArgumentError

LARGEST_INT = 2**63 - 1
LARGEST_FLOAT = float(np.finfo(np.float32).max)


def adds_fields(kind: type) -> bool:
    """Whether a dataclass's subclass must be made one anew, which takes half a millisecond of every import."""
    return any(ClassVar not in (hint, typing.get_origin(hint)) for hint in inspect.get_annotations(kind).values())


def conform(record: Any) -> None:
    """Turn each field into the plain Python type that it is annotated with, or refuse it."""
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        try:
            object.__setattr__(record, field.name, convert(value, field.type))
        except TypeError:
            expected = re.sub(r"<class '|'>|(\w+\.)+(?=\w)", "", str(field.type))
            raise ArgumentError(f"{field.name} must be a valid {expected}, not {value!r:.80}") from None


def convert(value: Any, kind: Any) -> Any:
    """`value` as a `kind`. Numbers must fit a kernel's arguments. Raises TypeError."""
    if type(value) is kind and (kind is str or (kind is int and abs(value) <= LARGEST_INT)):  # as most are
        return value
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    is_flag = isinstance(value, bool | np.bool_)
    if origin is types.UnionType:
        for part in parts:
            with contextlib.suppress(TypeError):
                return convert(value, part)
    elif origin is tuple and isinstance(value, tuple | list | np.ndarray):
        if parts[-1] is ...:
            return tuple(convert(item, parts[0]) for item in value)
        if len(value) == len(parts):
            return tuple(map(convert, value, parts))
    elif origin is dict and isinstance(value, dict):
        return {convert(key, parts[0]): convert(item, parts[1]) for key, item in value.items()}
    elif kind is int:
        if isinstance(value, Integral) and not is_flag and abs(int(value)) <= LARGEST_INT:
            return int(value)
    elif kind is float:
        if isinstance(value, Real) and not is_flag and abs(value) <= LARGEST_FLOAT:  # type: ignore[operator]
            return float(value)
    elif kind is bool and is_flag:
        return bool(value)
    elif kind is Any or (origin is None and isinstance(value, kind)):
        return value
    raise TypeError(f"expected {kind}, found {value!r:.80}")
