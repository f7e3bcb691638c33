"""Defines tipe's exceptions and warnings, and the checks that raise them for bad arguments.

Every error that a user can cause, with bad arguments, data or files, is a `TipeError`.
"""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

MAX_LISTED_CHOICES = 30  # in the message about an unknown name


class TipeError(Exception):
    """The base class of every error that tipe raises on purpose.

    Catch this to handle any bad argument, data or file. `tipe.errors` has its subclasses.

    Example:
        >>> try:
        ...     tipe.set_num_threads(0)
        ... except tipe.TipeError as error:
        ...     print(type(error).__name__)
        ArgumentError
    """


class ArgumentError(TipeError, ValueError):
    """An argument or setting has a value that cannot be used."""


class ShapeError(TipeError, ValueError):
    """A network's layers, or a network and its input, do not fit together."""


class OpenShapeError(ArgumentError):
    """An ONNX file does not fix the shape of an input, and the caller gave no `input_shape`."""


class DataError(TipeError, ValueError):
    """Images or labels are missing, malformed or out of range."""


class LimitError(TipeError):
    """A network, file or batch exceeds one of tipe's documented limits, or needs more memory than the machine has."""


class DivergedError(TipeError):
    """Training diverged: the loss or the weights became NaN or infinite."""


class FileError(TipeError):
    """A file or folder cannot be read, written or locked."""


class FormatError(FileError):
    """A file is not a model, or a model cannot be written in the format that was asked for."""


class TruncatedError(FormatError):
    """A model file ends early."""


class CorruptError(FormatError):
    """A model file fails a checksum, or describes something impossible."""


class VersionError(FormatError):
    """A model file is in a version of its format that this release does not read."""


class UnsupportedError(FormatError):
    """A model uses operators or attributes that cannot be imported from ONNX, or that the inference runtime lacks."""


class ResultWarning(UserWarning):
    """A warning that a model is worse than its main metric suggests, or worse than it was before training."""


def check_int(name: str, value: object, low: int = 1, high: float = 2**31 - 1) -> int:
    """Return the argument `name` as an int, or raise ArgumentError unless it is an integer from `low` to `high`.

    Both bounds are included. A bool does not count as an integer.
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ArgumentError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}")
    return int(value)


def check_pair(name: str, value: object) -> tuple[int, int]:
    """Return the argument `name` as (height, width), from one positive integer or two; or raise ArgumentError."""
    sizes = value if isinstance(value, tuple | list) else (value, value)
    if len(sizes) != 2:
        raise ArgumentError(f"{name} must be one number, or two (height, width), not {value!r}")
    return check_int(name, sizes[0]), check_int(name, sizes[1])


def check_float(name: str, value: object, low: float = 0, high: float = math.inf, ends: str = "[)") -> float:
    """Return the argument `name` as a float, or raise ArgumentError unless it is a number between `low` and `high`.

    `ends` says which bounds are allowed, in interval notation: "[)" includes `low` and excludes `high`.
    """
    low_bracket = ends[0]
    high_bracket = ends[1]
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        is_allowed_bound = (number == low and low_bracket == "[") or (number == high and high_bracket == "]")
        if low < number < high or is_allowed_bound:
            return number
    raise ArgumentError(f"{name} must be a number in {low_bracket}{low:g}, {high:g}{high_bracket}, not {value!r}")


def check_type(name: str, value: object, accepted_type: Any, expected: str) -> Any:
    """Return an argument unchanged, or raise ArgumentError if it has the wrong type.

    Args:
        name: The argument's name, for the message.
        value: The argument's value.
        accepted_type: Anything that `isinstance` takes. No annotation covers all of that, such as `Callable | None`.
        expected: The words that complete the message "{name} must be ...", such as "True or False".
    """
    if not isinstance(value, accepted_type):
        raise ArgumentError(f"{name} must be {expected}, not {value!r:.80}")
    return value


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return the end of a message about a mistyped name: the closest choice if one is close, or else a list of them."""
    choices = list(choices)
    closest = difflib.get_close_matches(str(word).lower(), choices, n=1)
    if closest:
        return f"did you mean {closest[0]!r}?"
    ellipsis = ", ..." if len(choices) > MAX_LISTED_CHOICES else ""
    return f"choose from {', '.join(choices[:MAX_LISTED_CHOICES])}{ellipsis}"


def check_choice(name: str, value: object, choices: Iterable[str]) -> str:
    """Return the argument `name` if it is one of `choices`, or else raise ArgumentError with a suggestion."""
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"unknown {name} {value!r}; {suggest(value, choices)}")
    return value
