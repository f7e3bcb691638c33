"""The manual is true: its `python` and `sh` examples run, and its references leave nothing out."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.common import ROOT
from tests.helpers.onnx_exclusions import EXCLUDED
from tipe.formats.onnx.importer import CONVERTERS
from tipe.ops.base import OPS, attribute_names
from tipe.support.system import IS_WINDOWS

PAGES = {page.name: page for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {
    name: re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL) for name, page in PAGES.items()
}


@pytest.mark.parametrize("page", [name for name in PAGES if EXAMPLES[name]])
def test_examples_run(page):
    if IS_WINDOWS and any(language == "sh" for language, _ in EXAMPLES[page]):
        pytest.skip("on Windows, there is no sh")
    shutil.copytree(ROOT / "datasets", "datasets")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, code in EXAMPLES[page]:
        command = [sys.executable, "-c", code] if language == "python" else ["sh", "-ec", code]
        done = subprocess.run(command, capture_output=True, text=True, env=env)
        assert done.returncode == 0, code + done.stderr


def missing(page, names):
    code = " ".join(re.findall("`([^`]+)`", PAGES[page].read_text("utf-8").replace("```", "")))
    return set(names) - set(re.findall(r"[\w-]+", code))


def test_the_reference_is_what_the_source_gives():
    pytest.importorskip("griffe")
    pages = runpy.run_path(str(ROOT / "docs/generate_reference.py"))["pages"]()
    committed = {path.name: path.read_text("utf-8") for path in ROOT.glob("docs/reference/*.md")}
    assert committed == pages, "run `make docs`"


def test_the_specifications_are_complete():
    assert not missing("format-tipe.md", [*OPS, *(name for op in OPS for name in attribute_names(op))])
    assert not missing("onnx.md", CONVERTERS)
    assert all(reason in PAGES["onnx.md"].read_text("utf-8") for reason in EXCLUDED.values())


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
