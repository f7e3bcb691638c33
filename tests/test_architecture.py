"""The shape of the package: imports run one way, commands use public names, and wrong arguments are named."""

import ast
import graphlib
import inspect
import warnings

import numpy as np
import pytest

import tipe
from tests.conftest import ROOT, batch
from tipe import nn
from tipe.engine import machine
from tipe.ops.tape import Buffer, Tape

# Each may import only from the rows below its own. docs/kernels.md draws the same.
LAYERS = [
    "__main__",
    "cli",
    "workflows",
    "training plots",
    "zoo data",
    "formats",
    "model",
    "tasks nn readers",
    "runtime",
    "evaluation engine",
    "ops",
    "dataset",
    "graph",
    "support",
    "errors _pool",
]
DEPTH = {name: depth for depth, row in enumerate(LAYERS) for name in row.split()}
SOURCES = {path: ast.parse(path.read_text()) for path in sorted((ROOT / "tipe").rglob("*.py"))}


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_of(path): tree for path, tree in SOURCES.items()}


def imports(tree):
    """The modules of tipe that a file imports, at any depth of it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.split(".")[0] == "tipe")
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.split(".")[0] == "tipe"):
            inner = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in MODULES else node.module for name in inner)


def test_imports_run_one_way():
    for module, tree in MODULES.items():
        for imported in imports(tree):
            ours, theirs = module.split(".")[1], [*imported.split("."), "__main__"][1]
            is_facade = (ours, imported) == ("cli", "tipe")
            assert is_facade or ours == theirs or DEPTH[theirs] > DEPTH[ours], f"{module} imports {imported}"


def test_no_modules_import_each_other():
    needs = {module: set(imports(tree)) - {module} for module, tree in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) >= len(MODULES)


def test_no_command_touches_a_private_name():
    for module in [module for module in MODULES if module.startswith("tipe.cli")]:
        for node in ast.walk(MODULES[module]):
            names = [getattr(node, "attr", "")]
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [*(getattr(node, "module", "") or "").split("."), *(alias.name for alias in node.names)]
            private = [name for name in names if name.startswith("_") and not name.endswith("__")]
            assert not private, f"{module}, line {node.lineno}: {private}"


def test_a_wrong_kernel_call_fails_when_it_is_recorded():
    tape = Tape(machine.kernels(), 1, 1, training=True)
    good = {"function": "Relu", "x": tape.buffer(4), "y": tape.buffer(4), "count": 4}
    tape.call("Activation", **good)
    for change in [
        {"cuont": 4},
        {"count": "4"},
        {"function": "Rule"},
        {"y": None},
        {"y": Buffer(3)},
        {"x": np.zeros(99)},
    ]:
        with pytest.raises((TypeError, ValueError, KeyError)):
            tape.call("Activation", **good | change)
    assert len(tape.calls) == 1


def calls():
    """Each public callable, with arguments that it accepts."""
    model = tipe.Model([nn.Conv2d(2, 3), nn.Flatten(), nn.Dense(2)], (1, 6, 6))
    data, trainer = tipe.data.Dataset(*batch(model, 8)), tipe.Trainer(model)
    pair, result = (data.images, data.labels), model.evaluate(data)
    trainer.save("run.tipe")
    found, plots = tipe.inspect("run.tipe"), tipe.plots
    yield from [
        (tipe.Model, [[nn.Flatten()], (2,)]),
        (tipe.Trainer, [model]),
        (tipe.Trainer.resume, ["run.tipe"]),
        (tipe.Preparation, [1, 6, 6]),
        (tipe.load, ["run.tipe"]),
        (tipe.inspect, ["run.tipe"]),
        (tipe.save, [model, "a.onnx"]),
        (tipe.export, [model, "a.tipe"]),
        (tipe.evaluate, [model, pair]),
        (tipe.set_num_threads, [1]),
        (tipe.data.load, [pair]),
        (tipe.data.prepare, [model, []]),
        (tipe.data.holds_data, ["run.tipe"]),
        (tipe.data.Dataset, list(pair)),
        (tipe.zoo.build, ["mlp", (2,)]),
        (tipe.zoo.layers, ["mlp"]),
        (tipe.Augment(), [data.images]),
        (tipe.Schedule().factor, [1, 2]),
        (plots.curves, [[]]),
        (plots.report, [result, data, None]),
        (result.mistakes, []),
        (lambda x: model.predict(x), [data.images]),
        (lambda value: setattr(trainer, "lr", value), [1]),
    ]
    yield from ((kind, []) for kind in (tipe.Adam, tipe.SGD, tipe.CrossEntropy, tipe.MeanSquaredError, tipe.Recipe))
    yield from ((kind, []) for kind in (tipe.Schedule, tipe.Augment))
    yield from ((getattr(plots, name), [None] * 2) for name in ("confusion", "scatter", "precision_recall", "filters"))
    yield from ((lambda value, n=name: setattr(model, n, value), [None]) for name in ("classes", "task", "preparation"))
    yield from ((getattr(found, name), ["conv1"]) for name in ("node", "nodes_of", "tensor", "weights"))
    yield from [(model.evaluate, [data]), (model.summary, []), (model.with_head, [2]), (model.predict_files, [[]])]
    yield from [(model.with_normalization, [0, 1]), (data.read, [0]), (data.subset, [[0]]), (data.split, [0.5])]
    yield from [(trainer.step, list(pair)), (trainer.gradients, list(pair)), (trainer.save, ["b.tipe"])]
    yield tipe.Trainer(model).fit, [data]


JUNK = [None, "junk", 1.5, -1, [], ["a", None], {"a": 1}, object(), np.ones((2, 2)), b"x", int]


def misuses(function, arguments):
    """The function's failures that are not tipe's own, when each argument in turn is junk."""
    signature = inspect.signature(function)
    given = signature.bind_partial(*arguments).arguments
    for name, parameter in signature.parameters.items():
        for junk in JUNK if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) else []:
            if name == "n" or (name == "distributed" and isinstance(junk, int)):
                continue
            try:
                with warnings.catch_warnings(action="ignore"):
                    function(**given | {name: junk})
            except tipe.TipeError:
                pass
            except Exception as error:
                yield f"{getattr(function, '__qualname__', function)}({name}={junk!r:.20}): {error!r:.80}"


def test_no_wrong_argument_gives_a_plain_python_error():
    assert [failure for function, arguments in calls() for failure in misuses(function, arguments)] == []


def test_no_wrong_argument_of_a_layer_gives_a_plain_python_error():
    needed = {"Conv2d": [2, 1], "Dense": [2], "MaxPool2d": [1], "AvgPool2d": [1], "Normalize": [0, 1], "Pad": [1]}
    needed |= {"ConvTranspose2d": [2, 1], "GroupNorm": [2], "Resize": [3]}
    needed |= {"Reshape": [(-1,)], "Transpose": [(0, 1, 2, 3)], "Residual": [[]], "split": [None, 2], "concat": [None]}
    failures = []
    for name in sorted(set(nn.__all__) - {"Layer", "Symbol"}):
        kind = getattr(nn, name)

        def build(kind=kind, **arguments):
            if inspect.isfunction(kind):
                key = next(iter(arguments))
                own = arguments[key] is None
                return tipe.Model(
                    lambda x: kind(**arguments | ({key: x if key == "x" else [x]} if own else {})), (2, 4, 4)
                )
            return tipe.Model([nn.Flatten() if kind is nn.Dense else [], kind(**arguments)], (2, 4, 4))

        signature = inspect.signature(kind if inspect.isfunction(kind) else kind.__init__)
        parameters = [parameter for key, parameter in signature.parameters.items() if key != "self"]
        build.__signature__, build.__qualname__ = signature.replace(parameters=parameters), name
        failures += misuses(build, needed.get(name, []))
    assert failures == []
