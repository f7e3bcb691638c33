"""Everything that a user can cause is one of these."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any


class TipeError(Exception):
    """The base of every error that tipe raises on purpose."""


class ArgumentError(TipeError, ValueError):
    """An argument or setting has a value that cannot be used."""


class ShapeError(TipeError, ValueError):
    """A network's layers, or a network and its input, do not fit together."""


class OpenShapeError(ArgumentError):
    """An ONNX file leaves the shape of an input open, and none was given."""


class DataError(TipeError, ValueError):
    """Images or labels are missing, malformed or out of range."""


class LimitError(TipeError):
    """Something is past a stated limit, or needs more memory than the machine has."""


class DivergedError(TipeError):
    """The loss or the weights stopped being finite."""


class FileError(TipeError):
    """A file or folder cannot be read, written or locked."""


class FormatError(FileError):
    """A file is not a model, or a model cannot be put in the format asked for."""


class TruncatedError(FormatError):
    """A model file ends early."""


class CorruptError(FormatError):
    """A model file fails a checksum, or describes something impossible."""


class VersionError(FormatError):
    """A model file is in a version of its format that this release does not read."""


class UnsupportedError(FormatError):
    """An ONNX file uses operators or attributes that cannot be imported."""


class ResultWarning(UserWarning):
    """A model is worse than its chief figure suggests, or than it was."""


def whole(name: str, value: object, low: int = 1, high: float = 2**31 - 1) -> int:
    """`value` as an int, if it is a whole number within bounds."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ArgumentError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}")
    return int(value)


def pair(name: str, value: Any) -> tuple[int, int]:
    """A size for both axes, or for each."""
    sizes = value if isinstance(value, tuple | list) else (value, value)
    if len(sizes) != 2:
        raise ArgumentError(f"{name} must be one number, or two (height, width), not {value!r}")
    return whole(name, sizes[0]), whole(name, sizes[1])


def real(name: str, value: object, low: float = 0, high: float = math.inf, ends: str = "[)") -> float:
    """`value` as a float, if it lies between `low` and `high`, which `ends` includes or not."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if low < number < high or (number == low and ends[0] == "[") or (number == high and ends[1] == "]"):
            return number
    raise ArgumentError(f"{name} must be a number in {ends[0]}{low:g}, {high:g}{ends[1]}, not {value!r}")


def instance(name: str, value: object, kind: Any, expected: str) -> Any:
    """`value`, if it is of a `kind`."""
    if not isinstance(value, kind):
        raise ArgumentError(f"{name} must be {expected}, not {value!r:.80}")
    return value


def suggest(word: object, choices: Iterable[str]) -> str:
    """The end of a message about a mistyped name: the nearest choice, or else all of them."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(word).lower(), choices, n=1)
    if nearest:
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(choices[:30])}{', ...' if len(choices) > 30 else ''}"


def one_of(name: str, value: object, choices: Iterable[str]) -> str:
    """`value`, if it is among `choices`."""
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"unknown {name} {value!r}; {suggest(value, choices)}")
    return value
