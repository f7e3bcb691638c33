"""Exports as C, compiled without a warning and compared with the training engine.

TIPE_TEST_C lists the compilers to try, with their options; `make exports` names many, and adds the large models.
"""

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tipe
from tests.helpers.c_programs import COMPILERS, call, library, outputs_of_c
from tests.helpers.common import FAMILIES, assert_close, batch, by_engine, small_cnn
from tests.helpers.onnx_models import REAL
from tests.helpers.op_rig import Rig
from tests.helpers.op_table import NOT_EXPORTED, TABLE
from tipe import nn
from tipe.nn.backbones import BACKBONES, Layers
from tipe.support.system import IS_WINDOWS

thorough = pytest.mark.skipif("TIPE_TEST_C" not in os.environ, reason="slow to compile; `make exports` runs it")


def side_by_side(arrays, count):
    return np.concatenate([array.reshape(count, -1) for array in arrays], axis=1)


def check(model, inputs, compiler):
    count = len(inputs[0]) if model.network.graph.batched else 1
    expected = side_by_side(by_engine(model, *inputs), count)
    found = outputs_of_c(model, side_by_side(inputs, count), compiler)
    assert_close(found, expected, 1e-4)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("name", [name for name in TABLE if name not in NOT_EXPORTED])
def test_each_op(name, compiler):
    drawn = []

    @settings(max_examples=4, phases=[Phase.generate])
    @given(st.data())
    def draw(data):
        drawn.append(TABLE[name](data.draw))

    draw()
    rig = Rig(drawn[-1], 2, 0)  # the first cases are the simplest
    check(rig.model, rig.inputs, compiler)


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("seed", range(4))
def test_random_graphs(seed, compiler):
    graph = pytest.importorskip("tests.helpers.random_graphs").RandomGraph(seed + 4 * COMPILERS.index(compiler))
    check(graph.model, graph.inputs(2), compiler)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_winograd_and_weights_as_strings(compiler):
    nn = tipe.nn
    block = nn.Residual([nn.Conv2d(17, 3, padding=1), nn.BatchNorm()])
    model = tipe.Model([nn.Conv2d(17, 3), block, nn.ReLU(), nn.Flatten(), nn.Dense(450)], (3, 13, 14))
    check(model, [batch(model, 2)[0]], compiler)
    assert all(word in Path("m.c").read_text() for word in ("KERNEL(winograd)", "char bytes["))
    assert "KERNEL(pool)" not in Path("m.c").read_text()


@thorough
@pytest.mark.parametrize("name", [*(f"zoo {name}" for name in tipe.zoo.NAMES), *FAMILIES])
def test_every_architecture(name):
    if name in BACKBONES:
        model = tipe.Model(functools.partial(BACKBONES[name], Layers(), 10), (3, 64, 64))
    else:
        model = tipe.zoo.build(name.split()[1], (3, 64, 64) if name.endswith(("18", "16", "alexnet")) else None)
    check(model, [batch(model, 1)[0]], "cc -O0")


@thorough
@pytest.mark.parametrize("path", [path for path in REAL if "coreml" not in path.name], ids=lambda path: path.name)
def test_real_onnx_files(path):
    model = tipe.load(path, **({"input_shape": (3, 48, 192)} if "paddle" in path.name else {}))
    random, graph = np.random.default_rng(0), model.network.graph
    check(model, [random.random((1,) * graph.batched + shape, np.float32) for shape in graph.inputs.values()], "cc -O0")


def test_two_models_in_one_library_and_two_threads_in_one_model():
    models = {"first": small_cnn(0), "second": small_cnn(1)}
    for name, model in models.items():
        ram = tipe.export(model, f"{name}.c").ram
        assert f"#define {name.upper()}_ARENA_BYTES {ram}\n" in Path(f"{name}.h").read_text()
    both, images = library("first.c", "second.c"), batch(models["first"], 40)[0]
    for name, model in models.items():
        run = getattr(both, f"{name}_run")
        with ThreadPoolExecutor(2) as pool:  # an arena may hold anything at the start
            found = pool.map(lambda x, run=run: call(run, x, 10, np.full(ram // 4, np.nan, np.float32)), images)
            assert_close(list(found), model.predict(images), 1e-4)


@pytest.mark.skipif(IS_WINDOWS, reason="no file may have that name")
def test_names_stay_text():
    names = ['"', "*/ x", "/*", "a\\", "??/", "two\nlines", "猫", "\x1b[2J%s", "\u202e1", "??"]
    model = tipe.Model([tipe.nn.Dense(10, name='*/ "??/\n层')], (4,))
    model.classes = names
    tipe.save(model, "7 wonders*é.c")
    stem = "model_7_wonders__ue9"
    Path("user.c").write_text(
        Path("7 wonders*é.h").read_text() + f"const void *used(void) {{ return {stem}_classes; }}\n"
    )
    found = (ctypes.c_char_p * 10).in_dll(library("7 wonders*é.c", "user.c"), f"{stem}_classes")
    assert [name.decode() for name in found] == names


def test_a_header_that_someone_wrote_is_kept():
    model = tipe.Model([nn.Dense(2)], (5,))
    for _ in ("written", "replaced"):
        tipe.save(model, "net.c")
    assert "picture" not in Path("net.h").read_text()
    Path("mine.h").write_text("int mine(void);")
    with pytest.raises(tipe.errors.FileError, match=r"mine\.h is not one of tipe's"):
        tipe.save(model, "mine.c")
    assert Path("mine.h").read_text() == "int mine(void);" and not Path("mine.c").exists()
