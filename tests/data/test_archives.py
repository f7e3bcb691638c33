"""Data sets in zip and tar archives."""

import io
import json
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.datafiles import put, write_folder, write_idx
from tipe.data import load
from tipe.data.sources import archives
from tipe.errors import DataError, LimitError

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 1, 12, 12), np.uint8)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
@pytest.mark.parametrize("on_top", [False, True])
def test_an_archive_gives_what_its_folder_does(kind, on_top):
    write_folder("classes", IMAGES, ["猫", "é"] * 6)
    os.link("classes/é/1.png", "classes/é/again.png")
    write_folder("table", IMAGES, ["images"] * 12)
    put("table/labels.csv", "".join(f"{i}.png,{i % 3}\n" for i in range(12)).encode())
    write_idx("idx/train-{}-idx{}-ubyte", IMAGES, np.arange(12) % 2)
    for folder in ("classes", "table", "idx"):
        packed = shutil.make_archive(folder, kind, *([".", folder] if on_top else [folder]))
        ours, theirs = load(packed), load(folder)
        assert (ours.classes, ours.test.fingerprint()) == (theirs.classes, theirs.test.fingerprint())


def test_commands_take_an_archive_and_notice_a_change(cli):
    for count in (12, 8):
        write_folder(f"{count}", IMAGES[:count], ["a", "b"] * (count // 2))
        put(f"{count}/__MACOSX/a/._0.png", b"litter")
        shutil.make_archive("set", "zip", f"{count}")
        assert json.loads(cli("inspect", "set.zip", "--json").out)["images"]["all"] == count
    assert len(os.listdir("cache/archives")) == 1
    assert len(tipe.zoo.lenet5((1, 12, 12), 2).predict_files("set.zip")) == 8


@pytest.mark.parametrize("name", ["../../../out.png", "a/..\\..\\..\\..\\out.png", "ABSOLUTE"])
def test_nothing_is_written_outside(name, tmp_path):
    name = name.replace("ABSOLUTE", str(tmp_path / "out.png"))
    with zipfile.ZipFile("set.zip", "w") as archive, tarfile.open("set.tar", "w") as tar:
        archive.writestr(name, b"x")
        tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    with tarfile.open("link.tar", "w") as tar:
        link = tarfile.TarInfo("a")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        tar.addfile(link)
        tar.addfile(tarfile.TarInfo("a/out.png"), io.BytesIO())
    for source in ("set.zip", "set.tar", "link.tar"):
        with pytest.raises(DataError, match=r"outside its folder|a link"):
            load(source)
    assert not list(tmp_path.rglob("out.png")) and not os.listdir("cache/archives")


def test_large_and_damaged_archives_are_refused(monkeypatch):
    write_folder("set", IMAGES, ["a", "b"] * 6)
    for kind in ("zip", "tar", "gztar"):
        whole = Path(shutil.make_archive("set", kind, "set"))
        content = whole.read_bytes()
        for length in (len(content) // 2 // 512 * 512, 10):
            put(cut := f"cut-{whole.name}", content[:length])
            with pytest.raises(DataError, match="truncated or corrupt"):
                load(cut)
    put("set/a/zeros.png", bytes(10**7))
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 10**6)
    for kind in ("zip", "gztar"):
        with pytest.raises(LimitError, match="unpacks to more than"):
            load(shutil.make_archive("set", kind, "set"))
    assert not os.listdir("cache/archives")
