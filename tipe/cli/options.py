"""Turns declared settings into command-line options, and holds the options that several commands have."""

import argparse
import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

import tipe
from tipe.run.config import FIELDS
from tipe.support.settings import flag, help_of
from tipe.tasks import TASKS

Fields = Mapping[str, dataclasses.Field[Any]]  # declared settings, by name


class Options(Protocol):
    """A parser, or a group of its options."""

    def add_argument(self, *names: str, **details: Any) -> argparse.Action:
        """Add an option, as argparse does."""


def sizes(text: str) -> list[int]:
    """Parse whole numbers such as 3,224,224 or 48x192."""
    return [int(word) for word in text.lower().replace("x", ",").split(",")]


def numbers(text: str) -> list[float]:
    """Parse numbers such as 0.9,0.999."""
    return [float(word) for word in text.split(",")]


def image_size(text: str) -> list[int]:
    """Parse a height and a width, or one number for both."""
    return sizes(text) * 2 if text.isdecimal() else sizes(text)


def weights(text: str) -> str | list[float]:
    """Parse class weights: numbers such as 1,2.5, one for each class, or "balanced", "corrected" or "none"."""
    return text if text in ("balanced", "corrected", "none") else numbers(text)


# How a setting is parsed, by its type. The parser leaves it at None, so that a run can tell which were given.
PARSING: dict[object, dict[str, Any]] = {
    bool | None: {"action": "store_const", "const": True},
    int | None: {"type": int, "metavar": "N"},
    float | None: {"type": float, "metavar": "X"},
    tuple[int, int] | None: {"type": image_size, "metavar": "N|HxW"},
    tuple[int, ...] | None: {"type": sizes, "metavar": "N,N"},
    tuple[float, ...] | None: {"type": numbers, "metavar": "X,X"},
    tuple[float, ...] | str | None: {"type": weights},
    tuple[str, ...] | None: {"nargs": "+", "action": "extend"},
}


def add_settings(parser: Options, fields: Fields, **helps: str) -> None:
    """Add a command-line option for each setting in `fields`, which are dataclass fields by name.

    `helps` replaces the help text of the settings that it names.
    """
    for name, field in fields.items():
        declaration = field.metadata["setting"]
        # PARSING has argparse's keyword arguments for each type, keyed as `int | None` and so on. The declaration's
        # `command_line` has keyword arguments that override them.
        by_type = PARSING.get(field.type | None, {})  # type: ignore[operator]
        choices = {"choices": declaration.choices} if declaration.choices else {}
        parser.add_argument(
            flag(name), help=helps.get(name, help_of(field)), **by_type | choices | declaration.command_line
        )
        if declaration.is_negatable:
            opposite = f"the opposite of {flag(name)}"
            parser.add_argument(flag(f"no_{name}"), dest=name, action="store_const", const=False, help=opposite)


def settings_in(args: argparse.Namespace, fields: Fields) -> dict[str, Any]:
    """Return, by name, the value of each setting in `fields` that the user gave. The others are None in `args`."""
    return {name: getattr(args, name) for name in fields if getattr(args, name) is not None}


def add_input_shape(parser: Options) -> None:
    """Add the option --input-shape, which gives one sample's shape for an ONNX file that leaves it open."""
    add_settings(parser, {"input_shape": FIELDS["input_shape"]})


def add_model(parser: argparse.ArgumentParser) -> None:
    """Add the model file that a command works on, with the options that say how to read it."""
    parser.add_argument("model", metavar="MODEL", help="a .tipe, ONNX, .safetensors or classic 1013 file")
    add_input_shape(parser)
    parser.add_argument("--task", choices=TASKS, help="what the model predicts (default: what its file says)")


def model_of(args: argparse.Namespace) -> tipe.Model:
    """Load the model that the options of `add_model` describe."""
    model = tipe.load(args.model, input_shape=args.input_shape)
    if args.task:
        model.task = args.task
    return model
