"""A public name's docstring is enough to use it: it names each argument, and its example runs."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import tipe
from tipe import nn

PACKAGE = Path(tipe.__file__).parent
WITH_EXAMPLES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>>" in path.read_text("utf-8")
]
# These are for tipe's other modules.
INTERNAL = {"of", "divided", "in_group_with", "with_task", "with_origin", "with_images", "take_over"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_examples_run(module):
    result = doctest.testmod(importlib.import_module(module), globs={"np": np, "tipe": tipe, "nn": nn})
    assert result.attempted and not result.failed


def public_callables():
    for space in (tipe, nn, tipe.data, tipe.plots):
        yield from (getattr(space, name) for name in space.__all__)
    yield from (getattr(tipe.zoo, name) for name in (*tipe.zoo.NAMES, "build", "layers", "pretrained"))
    for cls in (tipe.Model, tipe.Trainer, tipe.data.Dataset):
        yield from (getattr(cls, name) for name in vars(cls) if name[0] != "_" and name not in INTERNAL)


def test_every_public_callable_describes_each_of_its_arguments():
    undescribed = []
    for function in public_callables():
        if callable(function) and function not in (tipe.TipeError, tipe.Recipe, nn.Symbol):
            described = set(re.findall(r"^\s+\*?(\w+):", inspect.getdoc(function) or "", re.MULTILINE))
            missing = set(inspect.signature(function).parameters) - described - {"self"}
            undescribed += [f"{function.__qualname__}({name}=)" for name in missing]
    assert undescribed == []
