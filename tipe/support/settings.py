"""Declares settings once, as the fields of a dataclass.

The checks, the command line's options, and the signature and docstring of a function all come from that declaration.
"""

import dataclasses
import inspect
import textwrap
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from tipe.errors import ArgumentError, check_choice, suggest
from tipe.support.records import conform_field

Function = TypeVar("Function", bound=Callable[..., object])


@dataclass(frozen=True)
class Setting:
    """All that is declared about a setting, apart from its name, type and default, which its field has.

    Attributes:
        help: What it does, for `--help` and for docstrings.
        choices: The values that it may have, if there are few.
        convert: A function of the name and the value that checks the value, and expands any short form of it.
        needs: Another setting, and the values of it without which this one would have no effect.
        is_path: Whether the value may be a path.
        may_change: Whether it may be changed when a run is resumed.
        is_negatable: Whether the command line can set it to False, as --no-flip does.
        command_line: Arguments for argparse's `add_argument`, where those that follow from the type do not fit.
    """

    help: str
    choices: Collection[str] | None = None
    convert: Callable[[str, Any], object] | None = None
    needs: tuple[str, tuple[str, ...]] | None = None
    is_path: bool = False
    may_change: bool = False
    is_negatable: bool = False
    command_line: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def setting(help: str, default: object = None, **details: Any) -> Any:
    """Return the dataclass field that declares a setting. The `details` are the attributes of `Setting`.

    They and the `help` text are kept in the field's metadata, from which the checks and the command line are built.
    """
    return dataclasses.field(default=default, metadata={"setting": Setting(help, **details)})


def setting_fields(group: type) -> dict[str, dataclasses.Field[Any]]:
    """Return the fields of a dataclass that were made by `setting`, by name.

    `setting` marks a field as a user's option, by putting its help text and checks in the field's metadata.
    """
    return {field.name: field for field in dataclasses.fields(group) if "setting" in field.metadata}


def declarations(group: type) -> dict[str, Setting]:
    """Return the declaration of each setting of a dataclass, by name.

    A setting is a field that was made by `setting`. Its declaration holds its help text, choices and other checks.
    """
    return {name: field.metadata["setting"] for name, field in setting_fields(group).items()}


def check_settings(settings: object) -> None:
    """Check each setting of a frozen dataclass, and convert it in place to the type that it is annotated with.

    A setting's declaration may have a `convert` function, which checks the value and expands any short form, and a list
    of `choices`. Both are skipped for None. A bad value raises ArgumentError.
    """
    for name, declaration in declarations(type(settings)).items():
        value = getattr(settings, name)
        if value is not None and declaration.convert:
            object.__setattr__(settings, name, declaration.convert(name, value))
        conform_field(settings, name)
        if value is not None and declaration.choices:
            check_choice(name, getattr(settings, name), declaration.choices)


def given_settings(arguments: Mapping[str, object], known: Collection[str]) -> dict[str, Any]:
    """Return the keyword `arguments` that are not None, and refuse any whose name is not `known`.

    None means that the user did not give the setting, so that its default applies.
    """
    for name in arguments:
        if name not in known:
            raise ArgumentError(f"there is no setting {name!r}; {suggest(name, known)}")
    return {name: value for name, value in arguments.items() if value is not None}


def flag(name: str) -> str:
    """Return a setting's name on the command line: --batch-size for batch_size."""
    return "--" + name.replace("_", "-")


def option_words(name: str, value: object, declaration: Setting) -> list[str]:
    """Return the words that give a setting this value on the command line. There are none for one that is off."""
    if value is None or (value is False and not declaration.is_negatable):
        return []
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    parts = value if isinstance(value, tuple) else (value,)
    words = [str(part).removesuffix(".0") if isinstance(part, float) else str(part) for part in parts]
    if not all(isinstance(part, str) for part in parts):
        words = [",".join(words)]
    if any(word.startswith("-") for word in words):  # which would be taken for an option, if it stood alone
        return [f"{flag(name)}={word}" for word in words]
    return [flag(name), *words]


def help_of(field: dataclasses.Field[Any]) -> str:
    """Return a setting's help, with its default if that is a fixed value.

    `field` is a dataclass field that was made by `setting`, which keeps the help text in its metadata.
    """
    text: str = field.metadata["setting"].help
    if field.default is None:
        return text
    default = ",".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
    return f"{text} (default: {default})"


def lists_settings(fields: Mapping[str, dataclasses.Field[Any]]) -> Callable[[Function], Function]:
    """Return a decorator for a function that takes `**settings`, which makes `help` show each of them.

    They replace `**settings` in its signature, and are described at the end of its docstring. `fields` has the
    dataclass field that declares each one, by name.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        parameters = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
        lines = ["Settings:"]
        for name, field in fields.items():
            if name not in signature.parameters:
                keyword = inspect.Parameter.KEYWORD_ONLY
                parameters.append(inspect.Parameter(name, keyword, default=field.default, annotation=field.type))
                lines.append(f"    {name}: {help_of(field)}")
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        function.__doc__ = f"{function.__doc__}\n" + textwrap.indent("\n".join(lines), "    ")
        return function

    return decorate
