"""The .tipe format. `parse` and `compose` follow docs/format-tipe.md, and share no code with the package."""

import dataclasses
import json
import math
import re
import struct
import zlib
from dataclasses import MISSING
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.common import FILES, assert_close, batch, fuzz_rounds, small_cnn
from tipe import nn
from tipe.errors import CorruptError, FileError, FormatError, LimitError, TruncatedError, VersionError
from tipe.ops import OPS

FROZEN = FILES / "format-1.tipe"


def parse(content):
    magic, version, header_size, size, header_crc, crc = struct.unpack_from("<8sIIQII", content)
    header = content[32 : 32 + header_size]
    assert (magic, size) == (b"\x89TIPE\r\n\x1a", len(content)) and version in (1, 2, 3, 4)
    assert (crc, header_crc) == (zlib.crc32(content[:28]), zlib.crc32(header))
    return json.loads(header), content[32 + header_size :]


def compose(fields, data, version=1, header_size=None):
    header = json.dumps(fields).encode()
    header += b" " * (-(32 + len(header)) % 64)
    sizes = header_size or len(header), 32 + len(header) + len(data)
    start = struct.pack("<8sIIQI", b"\x89TIPE\r\n\x1a", version, *sizes, zlib.crc32(header))
    return start + struct.pack("<I", zlib.crc32(start)) + header + data


def tensors_in(content):
    (fields, data), found = parse(content), {}
    for entry in fields["tensors"]:
        start, count = entry["offset"], math.prod(entry["shape"])
        assert zlib.crc32(data[start : start + -(-count // 16) * 64]) == entry["crc32"]
        found[f"{entry['role']}:{entry['name']}"] = np.frombuffer(data, "<f4", count, start).reshape(entry["shape"])
    return found


def load(content):
    Path("file.tipe").write_bytes(content)
    return tipe.load("file.tipe")


def test_the_page_is_enough_to_read_a_file_and_the_bytes_are_always_the_same():
    model = small_cnn()
    tipe.save(model, "a.tipe")
    tipe.save(tipe.load("a.tipe"), "b.tipe")
    assert Path("a.tipe").read_bytes() == Path("b.tipe").read_bytes()
    found = tensors_in(Path("a.tipe").read_bytes())
    assert all(np.array_equal(found[f"parameter:{name}"], array) for name, array in model.parameters().items())


def test_format_1_opens_whole():
    known, trainer = np.load(FILES / "format-1.npz"), tipe.Trainer.resume(FROZEN)
    assert_close(trainer.model.predict(known["images"]), known["outputs"], 1e-5)
    assert (trainer.steps, len(trainer.history), trainer.model.classes) == (4, 1, ("cat", "dog", "émeu"))
    trainer.save("again.tipe")
    again = Path("again.tipe").read_bytes()
    run = parse(FROZEN.read_bytes())[0]["run"]
    run["progress"] |= {"merits": None, "findings": {}, "split_may_differ": True, "keeps_start": False}
    run["settings"]["augment"]["fill"], run["settings"]["loss"]["weigh"] = "zero", "classes"
    run["settings"]["augment"]["crop"], run["settings"]["rates"], run["settings"]["views"] = 1, [], None
    run["settings"] |= {"precision": "fp32", "accumulate": 1, "ema": None, "total_steps": None}
    run["progress"] |= {"passes": 4, "accumulated_batches": 0, "accumulated_mass": 0, "last_lr": 0, "fall": None}
    run["progress"]["sums"] = {"accuracy": run["progress"].pop("hits")}
    assert parse(again)[0]["run"] == run
    assert {name for name in known if ":" in name} == tensors_in(again).keys() >= {"second_moment:conv1.weight"}
    assert all(np.array_equal(known[name], array) for name, array in tensors_in(again).items())
    data = tipe.data.Dataset(known["images"], known["labels"], trainer.model.classes)
    trainer.fit(data, validation=data.subset(slice(5)))
    assert_close(trainer.model.predict(known["images"]), known["final_outputs"], 1e-4)


def test_format_2_opens_whole():
    known, trainer = np.load(FILES / "format-2.npz"), tipe.Trainer.resume(FILES / "format-2.tipe")
    model = trainer.model
    assert_close(model.predict(known["images"]), known["outputs"], 1e-5)
    assert (trainer.steps, model.task, model.classes) == (4, "multilabel", ("cat", "dog", "émeu"))
    assert model.preparation == tipe.Preparation(3, 8, 8, "crop", 0.9, "bicubic")
    trainer.save("again.tipe")
    found, written = (tensors_in(path.read_bytes()) for path in (Path("again.tipe"), FILES / "format-2.tipe"))
    assert all(name in found or ("moment" in name and not written[name].any()) for name in written)  # a frozen layer's
    assert all(np.array_equal(found[name], written[name]) for name in found)
    data = tipe.data.Dataset(known["images"], known["labels"], model.classes, task="multilabel")
    trainer.fit(data, validation=data.subset(slice(5)))
    assert_close(model.predict(known["images"]), known["final_outputs"], 1e-4)


def test_format_3_opens_whole():
    known, trainer = np.load(FILES / "format-3.npz"), tipe.Trainer.resume(FILES / "format-3.tipe")
    assert_close(trainer.model.predict(known["images"]), known["outputs"], 1e-5)
    assert trainer.model.preparation.background == (1, 2, 3) and trainer.session.progress.findings == {
        "reasons": {"lr": "why"}
    }
    trainer.save("again.tipe")
    found, written = (tensors_in(path.read_bytes()) for path in (Path("again.tipe"), FILES / "format-3.tipe"))
    assert found.keys() == written.keys() and "first_moment:conv1.weight" not in found
    assert all(np.array_equal(found[name], written[name]) for name in written)
    trainer.fit((known["images"], known["labels"]))
    assert_close(trainer.model.predict(known["images"]), known["final_outputs"], 1e-4)


def test_format_4_opens_whole():
    known = np.load(FILES / "format-4.npz")
    trainer = tipe.Trainer.resume(FILES / "format-4.tipe")
    assert_close(trainer.model.predict(known["images"]), known["outputs"], 1e-5)
    assert trainer.session.progress.keeps_start and not trainer.session.progress.split_may_differ
    data = tipe.data.load((known["images"], known["labels"]), group="none").unsplit
    assert trainer.model.network.has_seen(data).all()
    trainer.fit(data, validation=data.subset(slice(5)))
    assert_close(trainer.model.predict(known["images"]), known["final_outputs"], 1e-4)
    assert_close(trainer.averaged_model.predict(known["images"]), known["averaged_outputs"], 1e-4)


def test_format_4_with_several_parts_opens_whole():
    known = np.load(FILES / "format-4.npz")
    encoder, critic = (tipe.load(FILES / "format-4-parts.tipe", part=name) for name in ("first.0", "second"))
    gain = nn.parameter(0.0)
    trainers = {
        "first": tipe.Trainer([encoder, gain], tipe.Adadelta(), objective=lambda x: critic(encoder(x) * gain) ** 2),
        "second": tipe.Trainer(critic, tipe.RMSprop(), objective=lambda x: (critic(encoder(x)) - 1) ** 2),
    }
    tipe.restore(trainers, FILES / "format-4-parts.tipe")
    losses = [trainer.step(known["images"]) for _ in range(3) for trainer in trainers.values()]
    assert_close(losses, known["losses_of_parts"], 1e-4)


def test_every_truncation_and_every_changed_byte_is_refused():
    trainer = tipe.Trainer(tipe.Model([nn.Dense(2)], (3,)))
    trainer.step(*batch(trainer.model, 2))
    trainer.save("run.tipe")
    content = Path("run.tipe").read_bytes()
    for place in range(len(content)):
        with pytest.raises(TruncatedError):
            load(content[:place])
        for change in (0x01, 0x81, 0xFF):
            with pytest.raises(FormatError):
                load(content[:place] + bytes([content[place] ^ change]) + content[place + 1 :])


def test_errors_tell_their_causes_apart():
    content = FROZEN.read_bytes()
    fields, data = parse(content)
    for error, complaint, bad in [
        (FormatError, "not a model file", b"hello, world"),
        (FormatError, "pickle", b"\x80\x04\x95"),
        (FormatError, "Git LFS", b"version https://git-lfs.github.com/spec/v1"),
        (CorruptError, "the tensor 'normalize1.mean'", content[: -len(data)] + b"1234" + data[4:]),
        (CorruptError, "second_moment", content[:-64] + b"1234" + content[-60:]),
        (CorruptError, "follow its declared end", content + b"\0"),
        (VersionError, "newer version", compose(fields, data, version=5)),
        (LimitError, "header", compose(fields, data, header_size=2**31)),
    ]:
        with pytest.raises(error, match=complaint):
            load(bad)
    fields["graph"]["inputs"][0]["shape"][0] = 5
    with pytest.raises(CorruptError, match="conv1"):
        load(compose(fields, data))
    fields["tensors"][-1]["shape"] = [2**40]
    with pytest.raises(CorruptError, match="tensors need"):
        load(compose(fields, data))
    with pytest.raises(FileError, match=r"missing.tipe: No such file"):
        tipe.load("missing.tipe")


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_fuzzed_headers_with_valid_checksums(request, monkeypatch):
    """Each is refused when it is read, or else it runs and exports, and its run trains or is refused in turn."""
    monkeypatch.setattr(tipe.support.memory, "capacity", lambda: 200_000_000)
    image = [nn.Pad(1, "edge"), nn.Conv2d(4, 3, groups=2), nn.AvgPool2d(2), nn.Upsample(), nn.LocalResponseNorm(3)]
    mixed = [lambda x: nn.concat([x[:, 1:], x @ x]), nn.Transpose((0, 2, 1, 3)), nn.Softmax(), nn.GlobalAvgPool2d()]
    tipe.Trainer(tipe.Model([image, mixed, nn.PReLU(), nn.Flatten()], (2, 4, 4))).save("other.tipe")
    seeds = {1: FROZEN.read_bytes(), 4: Path("other.tipe").read_bytes()}
    odd = [-1, 0, 1, 2, 3, 5, 9, 1000, 2**31 - 1, 2**40, 2**70, 0.5, 1e300, None, True, "", "Conv", "Take", [], [1], {}]
    accepted = trained = 0
    for random in fuzz_rounds(request, 1500):
        version = random.choice(list(seeds))
        fields, data = parse(seeds[version])
        for _ in range(random.integers(1, 3)):
            spots = list(places(fields if random.random() < 0.4 or "graph" not in fields else {"": fields["graph"]}))
            (owner, key), (donor, other) = (spots[i] for i in random.integers(len(spots), size=2))
            if (choice := random.random()) < 0.1:
                del owner[key]
            else:
                owner[key] = json.loads(json.dumps(donor[other] if choice < 0.3 else odd[random.integers(len(odd))]))
        try:
            model = load(compose(fields, data, version))
        except (FormatError, LimitError):
            continue
        shapes = model.network.graph.inputs.values()
        if max(math.prod(shape) for shape in model.network.shapes.values()) > 10**5:
            continue
        accepted += 1
        inputs = [np.ones((2, *shape) if model.network.graph.batched else shape, np.float32) for shape in shapes]
        model.predict(*inputs)
        tipe.save(model, "file.onnx")
        try:
            trainer = tipe.Trainer.resume("file.tipe")
        except FormatError:
            continue
        try:
            trainer.gradients(inputs[0], [0, 1])
            trained += 1
        except tipe.TipeError as error:  # a changed network may no longer suit its loss, or may overflow
            assert re.search("cross-entropy needs|class weights|NaN or infinite|no batch axis|three axes", str(error))
    assert accepted > 50 and trained > 40


def test_attributes_that_a_file_leaves_out_have_their_defaults():
    """As in every file that was written before an attribute was added."""
    fields, data = parse(FROZEN.read_bytes())
    conv = next(node for node in fields["graph"]["nodes"] if node["op"] == "Conv")
    assert (conv["attributes"].pop("dilation"), conv["attributes"].pop("groups")) == ([1, 1], 1)
    known = np.load(FILES / "format-1.npz")
    assert_close(load(compose(fields, data)).predict(known["images"]), known["outputs"], 1e-5)
    conv["attributes"]["colour"] = 1
    with pytest.raises(CorruptError, match=r"conv1.*colour"):
        load(compose(fields, data))


def test_released_ops_gain_only_attributes_with_defaults_and_keep_the_defaults_that_they_have():
    for name, released in json.loads((FILES / "attributes.json").read_text()).items():
        now = {f.name: "required" if f.default is MISSING else f.default for f in dataclasses.fields(OPS[name])}
        assert json.loads(json.dumps({key: now.pop(key) for key in released})) == released
        assert "required" not in now.values(), name
