"""Writes a run's settings as options of `tipe train`: the command that repeats it, and the table of what it chose."""

import os
from typing import Any

from tipe.run.config import SETTINGS, Recipe
from tipe.run.findings import Findings
from tipe.support.settings import option_words
from tipe.support.system import shell_line


def command_of(recipe: Recipe, findings: Findings, with_folders: bool) -> str | None:
    """Return the command that repeats a run, or None if it was given something that exists only in Python.

    It has only the user's own settings, since a run makes the same choices again. Unless it is `with_folders`, each
    path is cut to its last name.
    """
    if findings.given is None:
        return None
    words = ["tipe", "train"]
    for name in sorted(findings.given, key=lambda name: name != "data"):
        value = getattr(recipe, name) if with_folders else shareable_value(recipe, name)
        words += option_words(name, value, SETTINGS[name])
    return shell_line(words)


def settings_facts(recipe: Recipe, findings: Findings) -> dict[str, dict[str, Any]]:
    """Return each setting that had an effect, with its `value`, its `option` as one would type it, and any `reason`."""
    facts = {}
    for name in sorted(SETTINGS, key=lambda name: name not in (findings.given or ())):  # the user's own first
        value = shareable_value(recipe, name)
        words = option_words(name, value, SETTINGS[name])
        if words and name not in findings.without_effect:
            facts[name] = {"value": value, "option": shell_line(words), "reason": findings.reasons.get(name, "")}
    return facts


def shareable_value(recipe: Recipe, name: str) -> Any:
    """Return a setting's value. An absolute path is cut to its last name, which shows none of the user's folders."""
    value = getattr(recipe, name)
    return os.path.basename(value) if value and SETTINGS[name].is_path and os.path.isabs(value) else value
