"""Writes docs/reference/ from the docstrings and from the commands' options. `make docs` runs it.

The pages are committed, so that they can be read without building anything. A test fails if they are out of date.
"""

import argparse
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import griffe

import tipe
from tipe.cli import COMMANDS, build_parser
from tipe.tasks import TASKS

FOLDER = Path(__file__).with_name("reference")
NOTICE = "<!-- Written by docs/generate_reference.py. Edit the source, and run `make docs`. -->"
TABLE_TITLES = {"parameters": "Argument", "attributes": "Attribute", "raises": "Raises"}
# These members have no underscore, since tipe's other modules use them, but they are not for users.
INTERNAL = {
    "Model": {"of", "expectations"},
    "Trainer": {"contents", "take_over"},
    "Symbol": {"axis", "operand", "then"},
    "Data": {"description", "image_description", "map", "rows"},
    "Dataset": {"divided", "fingerprint", "group_keys", "hashes", "in_group_with", "reading", "strata", "take_over"}
    | {"renumbered", "with_images", "with_origin", "with_task"},
    "Evaluation": {"baseline_description", "best_threshold", "error", "figures", "group_count", "group_numbers"}
    | {"has_outcome", "headline", "is_missed", "is_object", "loss_error", "merit", "metrics_of", "mistake"}
    | {"most_confused", "rows_of", "shown", "truth", "weakest_of", "weakest_rows", "wrong_rows"},
}
# The classes whose methods and properties are listed. Any other is used only through its constructor.
WITH_MEMBERS = ("Model", "Trainer", "Evaluation", "Run", "Inspection", "Symbol", "Layer", "Dataset", "Data")


def prose(text: str) -> str:
    """Return a docstring's text as Markdown, in which what looks like a tag or emphasis is shown as it is."""
    parts = re.split(r"(`[^`]*`|(?m:^    .*$))", text)  # every other part is code
    parts[::2] = [re.sub(r"<(?=[\w/])", "&lt;", part).replace("*", r"\*") for part in parts[::2]]
    return "".join(parts)


def table(heading: str, rows: list[tuple[str, str]]) -> str:
    """Return a table of names and their descriptions."""
    lines = [f"| {heading} | Description |", "|---|---|"]
    for name, description in rows:
        cells = [f"`{name}`", prose(" ".join(description.split()))]
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join(lines)


def docstring_blocks(value: object) -> Iterator[str]:
    """Yield the paragraphs, tables and examples of an object's docstring, which is in Google's style."""
    text = (inspect.getdoc(value) or "").replace("\nExample:", "\nExamples:").replace("\nSettings:", "\nArgs:")
    options: dict[str, Any] = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    for section in griffe.Docstring(text).parse("google", **options):
        kind = section.kind.value
        if kind in TABLE_TITLES:
            rows = [(getattr(item, "name", None) or item.annotation, item.description) for item in section.value]
            yield table(TABLE_TITLES[kind], rows)
        elif kind in ("returns", "yields"):
            yield f"**{kind.capitalize()}:** " + prose(" ".join(item.description for item in section.value))
        elif kind == "examples":
            yield from (f"```pycon\n{part}\n```" if ">>>" in part else prose(part) for _, part in section.value)
        elif kind == "admonition":
            yield f"**{section.title}:**\n\n{prose(section.value.description)}"
        else:
            yield prose(section.value)


def signature(name: str, function: Any) -> str:
    """Return a block of code that shows how a function or class is called, without the annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    line = f"{name}{inspect.Signature(parameters)}"
    return "```py\n" + textwrap.fill(line, 100, subsequent_indent="    ", break_on_hyphens=False) + "\n```"


def member_blocks(cls: type, name: str, skipped: set[str]) -> Iterator[str]:
    """Yield a table of a class's properties, and a section for each of its methods."""
    members = {key: value for key, value in vars(cls).items() if key[0] != "_" and key not in skipped}
    properties = {key: one for key, one in members.items() if isinstance(one, property | functools.cached_property)}
    if properties:
        texts = [(key, re.sub("^Return,? ", "", inspect.getdoc(one) or "")) for key, one in properties.items()]
        yield table("Property", [(key, text[0].upper() + text[1:]) for key, text in texts])
    for key in members:
        method = getattr(cls, key)
        if inspect.isroutine(method) and key not in properties:
            yield from [f"### {name}.{key}", signature(key, method), *docstring_blocks(method)]


def name_blocks(module: ModuleType, name: str) -> Iterator[str]:
    """Yield the section for one of a module's public names."""
    value = getattr(module, name)
    yield f"## {name}"
    if not callable(value):
        yield ", ".join(f"`{item}`" for item in value)
        return
    is_exception = isinstance(value, type) and issubclass(value, Exception)
    if is_exception:
        yield "A subclass of " + " and ".join(f"`{base.__name__}`" for base in value.__bases__) + "."
    elif value not in (tipe.Evaluation, tipe.Run, tipe.Export, tipe.Inspection, tipe.Recipe, tipe.nn.Symbol):
        yield signature(f"{module.__name__}.{name}", value)  # users make none of the others by hand
    yield from docstring_blocks(value)
    if name in WITH_MEMBERS:
        yield from member_blocks(value, name, INTERNAL.get(name, set()))
    if value is tipe.Evaluation:
        for task in TASKS.values():
            inherited = set(vars(tipe.Evaluation)) - {"confusion", "precision", "recall"}
            yield from [f"### Evaluation of the task {task.name}", *docstring_blocks(task.metrics)]
            yield from member_blocks(task.metrics, name, INTERNAL[name] | inherited)


def module_page(module: ModuleType, names: list[str]) -> list[str]:
    """Return the blocks of the page for a module's public names."""
    names = [name for name in sorted(names, key=str.lower) if not inspect.ismodule(getattr(module, name))]
    index = ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
    sections = [block for name in names for block in name_blocks(module, name)]
    return [f"# {module.__name__}", prose(str(module.__doc__).partition("\n\n")[0]), index, *sections]


def option_rows(parser: argparse.ArgumentParser, actions: list[argparse.Action]) -> list[tuple[str, str]]:
    """Return each option as `--help` spells it, with its help. argparse has no public way to get either."""
    formatter = parser._get_formatter()
    rows = []
    for action in actions:
        if action.dest != "help":
            rows.append((formatter._format_action_invocation(action), formatter._expand_help(action)))
    return rows


def commands_page() -> list[str]:
    """Return the blocks of the page for all the commands."""
    blocks = [
        "# Commands",
        "These are the options that `tipe COMMAND --help` prints. `python -m tipe` is the same as `tipe`. Each command "
        "is also [one call in Python](tipe.md), where `--batch-size` is `batch_size=`.",
    ]
    (subparsers,) = (action for action in build_parser()._actions if action.dest == "command")
    for name, module in COMMANDS.items():
        parser = subparsers.choices[name]
        examples = "\n".join(f"$ {line.strip()}" for line in module.EXAMPLES.strip().splitlines())
        blocks += [f"## tipe {name}", module.__doc__, f"```console\n{examples}\n```"]
        for group in parser._action_groups:
            rows = option_rows(parser, group._group_actions)
            if rows and group.title not in ("positional arguments", "options"):
                blocks.append(f"### {group.title.capitalize()}")
            if rows:
                blocks.append(table("Argument" if group.title == "positional arguments" else "Option", rows))
    return blocks


def pages() -> dict[str, str]:
    """Return the text of each page, by its file's name."""
    errors = [
        name for name, value in vars(tipe.errors).items() if isinstance(value, type) and issubclass(value, Exception)
    ]
    blocks = {
        "commands.md": commands_page(),
        "tipe.md": module_page(tipe, tipe.__all__),
        "nn.md": module_page(tipe.nn, tipe.nn.__all__),
        "data.md": module_page(tipe.data, tipe.data.__all__),
        "zoo.md": module_page(tipe.zoo, [*tipe.zoo.NAMES, "NAMES", "build", "layers", "pretrained"]),
        "plots.md": module_page(tipe.plots, tipe.plots.__all__),
        "errors.md": module_page(tipe.errors, errors),
    }
    return {name: "\n\n".join([title, NOTICE, *rest]) + "\n" for name, (title, *rest) in blocks.items()}


if __name__ == "__main__":
    for file_name, page in pages().items():
        (FOLDER / file_name).write_text(page, "utf-8", newline="\n")
