"""tipe from Python objects, and in Jupyter."""

import os
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tipe
from tests.helpers.common import ROOT, weights_of
from tests.helpers.datafiles import write_colours
from tipe.errors import DataError
from tipe.support import terminal

QUICK = {"model": "mlp", "epochs": 2, "plots": False, "progress": False}


class Items:
    classes = ("blue", "green", "red")

    def __init__(self, files, change):
        self.files, self.change = files, change

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.change(Image.open(self.files[index])), self.classes.index(self.files[index].parent.name)


def test_a_frame_paths_and_a_dataset_give_what_the_folder_gives():
    pandas = pytest.importorskip("pandas")
    expected = tipe.train(write_colours("set", 10), **QUICK).model
    files = sorted(Path("set").glob("*/*"))
    labels = [file.parent.name for file in files]
    frame = pandas.DataFrame({"kind": labels, "path": files, "weight": np.arange(30.5, 60)}, index=range(90, 60, -1))
    for data, more in [
        (frame, {"target": "kind"}),
        ((files, labels), {}),
        ((frame.path.astype(str), frame.kind), {}),
        (Items(files, lambda image: image), {}),
        (Items(files, lambda image: np.asarray(image).transpose(2, 0, 1)), {}),
    ]:
        model = tipe.train(data, **more, **QUICK).model
        assert model.classes == expected.classes and weights_of(model) == weights_of(expected)
    frame.loc[90, "weight"] = None
    with pytest.warns(match="1 row of the table without a label"):
        assert tipe.data.load(frame, target="weight").task == "regress"
    assert tipe.data.load((files, [["a b"], ["a b", "c"], []] * 10)).classes == ("a b", "c")
    assert tipe.data.load((files, np.arange(60.5, 120).reshape(30, 2))).unsplit.labels[1].tolist() == [62.5, 63.5]
    with pytest.raises(DataError, match="no column holds the paths"):
        tipe.data.load(frame[["kind", "weight"]])


def test_callbacks_get_every_step_and_epoch():
    steps, epochs = [], []
    run = tipe.train(write_colours("set", 10), on_step=steps.append, on_epoch=epochs.append, batch_size=100, **QUICK)
    assert epochs == run.history and [figures["step"] for figures in steps] == [1, 2]


def test_the_example_notebook_runs_quietly_and_shows_its_objects(monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(ROOT / "docs/example.ipynb", 4)
    nbclient.NotebookClient(notebook, timeout=120).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    streams = [output for output in outputs if output.output_type == "stream"]
    printed = "".join(output.text for output in streams)
    assert {output.name for output in streams} == {"stdout"} and "Warning" not in printed and printed.count("\n") < 12
    pages = [output.data["text/html"] for output in outputs if "text/html" in output.get("data", {})]
    assert len(pages) == 4 and "<iframe" in pages[1] and "<table>" in pages[0]


def test_a_note_in_a_notebook_is_a_plain_line_that_filters_still_govern(monkeypatch, capsys):
    monkeypatch.setattr(terminal, "in_notebook", lambda: True)
    for action in ("always", "ignore"):
        with warnings.catch_warnings(action=action):
            terminal.note(action)
    assert capsys.readouterr() == ("note: always\n", "")
