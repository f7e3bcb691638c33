"""`Choices`: a run's settings while they are being decided, each with its reason."""

from collections.abc import Mapping
from typing import Any, NamedTuple

GIVEN = "it was given"  # the reason for a setting of the user's


class Choice(NamedTuple):
    """A setting's `value`, and the `reason` for it. A run prints the reason of a choice that `is_risky` at once."""

    value: object
    reason: str = ""
    is_risky: bool = False


class Choices:
    """The settings that have been decided so far. The first decision on a setting holds, and the user's come first.

    So the functions that choose defaults are called from the most specific to the most general.

    Args:
        given: The settings that the user gave.
        fixed_defaults: The value of every setting that nothing decides.
    """

    def __init__(self, given: Mapping[str, object], fixed_defaults: Mapping[str, object]) -> None:
        """Start with the user's `given` settings decided. `fixed_defaults` has the values of undecided ones."""
        self.given = given
        self.decided = {name: Choice(value, GIVEN) for name, value in given.items()}
        self._fixed_defaults = fixed_defaults

    def __getitem__(self, name: str) -> Any:
        """Return a setting's decided value, or its fixed default if nothing has decided it yet."""
        return self.decided[name].value if name in self.decided else self._fixed_defaults[name]

    def default(self, name: str, value: object, reason: str = "", *, is_risky: bool = False) -> None:
        """Decide a setting, unless it has been decided already.

        The `reason` explains the value to the user. A run prints it at once if the choice `is_risky`.
        """
        self.decided.setdefault(name, Choice(value, reason, is_risky))

    def any_given(self, *names: str) -> bool:
        """Return whether the user gave any of those settings."""
        return any(name in self.given for name in names)
