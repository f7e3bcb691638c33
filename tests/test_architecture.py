"""The shape of the package: imports run one way, commands use public names, and wrong arguments are named."""

import ast
import graphlib
import inspect
import pydoc
import re
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest

import tipe
from tests.helpers.common import ROOT, batch
from tipe import nn
from tipe.engine import machine
from tipe.ops.tape import Buffer, Tape
from tipe.run.train import run_stages
from tipe.tasks import TASKS

SOURCE = Path(tipe.__file__).parent.parent  # which may be installed
# Each may import only from the rows below its own. CONTRIBUTING.md has the same table.
LAYERS = [
    "__main__",
    "cli",
    "run",
    "training plots",
    "zoo",
    "formats",
    "model",
    "checkpoint",
    "tasks",
    "augment",
    "network",
    "nn runtime",
    "evaluation engine",
    "ops",
    "data",
    "graph",
    "support",
    "errors _pool",
]
DEPTH = {name: depth for depth, row in enumerate(LAYERS) for name in row.split()}
SOURCES = {path: ast.parse(path.read_text("utf-8")) for path in sorted((SOURCE / "tipe").rglob("*.py"))}


def module_of(path):
    return ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_of(path): tree for path, tree in SOURCES.items()}


def imports(tree):
    """The modules of tipe that a file imports: at any depth of it, and under TYPE_CHECKING too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.split(".")[0] == "tipe")
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.split(".")[0] == "tipe"):
            inner = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in MODULES else node.module for name in inner)


def test_imports_run_one_way():
    for module, tree in MODULES.items():
        for imported in imports(tree):
            ours, theirs = ([*name.split("."), "__main__"][1] for name in (module, imported))
            is_facade = (ours, imported) == ("cli", "tipe")
            assert is_facade or ours == theirs or DEPTH[theirs] > DEPTH[ours], f"{module} imports {imported}"


def test_no_modules_import_each_other():
    needs = {module: set(imports(tree)) - {module} for module, tree in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) >= len(MODULES)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in ("_pool", "_exit", "_replace", "_asdict")


def test_no_module_touches_the_private_names_of_another():
    for module, tree in MODULES.items():
        nodes = list(ast.walk(tree))
        own = {n.name for n in nodes if isinstance(n, ast.FunctionDef)}
        own |= {n.target.id for n in nodes if isinstance(n, ast.AnnAssign) and isinstance(n.target, ast.Name)}
        stores = [n for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)]
        own |= {n.attr for n in stores if ast.unparse(n.value) in ("self", "cls")}
        used = {n.attr for n in nodes if isinstance(n, ast.Attribute)} - own
        used |= {alias.name for n in nodes if isinstance(n, ast.ImportFrom) for alias in n.names}
        assert not set(filter(is_private, used)), module


# Outside the tasks' folders and their kinds of label, only these lines may name a task. They say what its public
# names are, and where those live.
NAMING = {
    "tipe.plots": "from tipe.tasks.",
    "tipe.zoo": "TASK_BY_ARCHITECTURE =",
    "tipe.model": "SEGMENT",
}
OUTSIDE_TASKS = {
    module_of(path): path for path in SOURCES if not re.match(r"tipe\.(tasks|data\.labels)\b", module_of(path))
}


def test_no_general_module_names_a_task():
    """A task is guessed in `tasks/guess.py` from a network, and in `data/labels/guess.py` from labels."""
    names = "|".join(TASKS)
    for path, tree in SOURCES.items():
        module = module_of(path)
        if re.match(rf"tipe\.(tasks\.({names}|guess)|data\.labels\.(boxes|masks|points|kinds|guess))\b", module):
            continue
        lines = path.read_text("utf-8").splitlines()
        for node in ast.walk(tree):
            is_name = isinstance(node, ast.Constant) and node.value in list(TASKS)
            is_task = isinstance(node, ast.Name) and node.id.lower() in TASKS and node.id.isupper()
            is_import = isinstance(node, ast.ImportFrom) and re.match(rf"tipe\.tasks\.({names})", node.module)
            if is_name or is_task or is_import:
                line = lines[node.lineno - 1]
                assert NAMING.get(module, "\n") in line and not re.search(r"\b(if|isinstance)\b", line), (module, line)
    for path in (SOURCE / "tipe/formats/web").rglob("*.js"):
        assert not re.search(rf"\b({names})\b[\":]", path.read_text("utf-8")), path


def task_flags():
    """The attributes of the tasks' parts that are True for some tasks and False for others."""
    values = defaultdict(set)
    for task in TASKS.values():
        for part in vars(task).values():
            for name in dir(part):
                if isinstance(getattr(part, name, None), bool):
                    values[name].add(getattr(part, name))
    return {name for name, seen in values.items() if len(seen) > 1}


def test_no_general_module_asks_which_task_it_has():
    """A flag of a task may say one thing, and steer one decision. One that is asked all over stands for the task.

    `has_classes` says what the labels are, which decides much. No general module may ask for a part's class either.
    """
    uses = Counter()
    parts = {cls.__name__ for task in TASKS.values() for part in vars(task).values() for cls in type(part).__mro__}
    for module, path in OUTSIDE_TASKS.items():
        for node in ast.walk(SOURCES[path]):
            if isinstance(node, ast.Attribute):
                uses[node.attr] += 1
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"):
                assert ast.unparse(node.args[1]) not in parts - {"str", "type"}, module
    flags = task_flags() - {"has_classes"}
    assert flags and {name: uses[name] for name in flags if uses[name] > 1} == {}


def test_the_function_that_runs_train_fits_on_a_screen():
    assert len(inspect.getsourcelines(run_stages)[0]) <= 40


def test_each_statement_assigns_one_thing():
    """`a, b = x, y` is for a swap only."""
    crowded = []
    for module, tree in MODULES.items():
        for node in ast.walk(tree):
            if (
                isinstance(node, ast.Assign)
                and isinstance(node.targets[0], ast.Tuple)
                and isinstance(node.value, ast.Tuple)
            ):
                targets, values = ({ast.unparse(item) for item in side.elts} for side in (node.targets[0], node.value))
                crowded += [f"{module}:{node.lineno}"] if targets != values else []
    assert crowded == []


def test_tests_share_only_helpers_and_patch_nothing_private():
    for path in ROOT.glob("tests/**/test_*.py"):
        text = path.read_text("utf-8")
        assert not re.search(r"^\s*(from|import) tests\S*\btest_", text, re.MULTILINE), path
        assert not re.search(r"(setattr|delattr|patch\.object)\([^,()]+, \"_[a-z]", text), path


def test_no_two_classes_share_a_name():
    names = Counter(n.name for tree in MODULES.values() for n in tree.body if isinstance(n, ast.ClassDef))
    ops_and_layers = set(nn.__all__) & set(tipe.ops.OPS)
    assert {name for name, count in names.items() if count > 1} == ops_and_layers


def test_every_public_callable_shows_its_real_parameters():
    spaces = [(tipe, tipe.__all__), (nn, nn.__all__), (tipe.data, tipe.data.__all__), (tipe.plots, tipe.plots.__all__)]
    found = [getattr(space, name) for space, names in [*spaces, (tipe.zoo, tipe.zoo.NAMES)] for name in names]
    found += [
        getattr(kind, n) for kind in (tipe.Model, tipe.Trainer, tipe.data.Dataset) for n in vars(kind) if n[0] != "_"
    ]
    lists = {"Sequential": "layers", "Concat": "branches", "predict": "inputs", "with_outputs": "layers"}
    lists |= {"step": "batch", "gradients": "batch", "grad": "arrays"}
    for function in [f for f in found if callable(f) and f is not tipe.TipeError]:
        parameters = inspect.signature(function).parameters.values()
        starred = [p.name for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        assert starred == ([lists[function.__name__]] if function.__name__ in lists else []), function
    assert "Conv2d(channels: int, kernel_size" in pydoc.render_doc(nn.Conv2d, renderer=pydoc.plaintext)
    assert {"epochs", "pretrained", "out"} < set(inspect.signature(tipe.train).parameters)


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
MEANINGLESS = [JUNK[7], int]  # no parameter has any use for these


def misuses(function, arguments):
    """When each argument in turn is junk: the function's failures that are not tipe's own, and what it lets pass."""
    signature = inspect.signature(function)
    given = signature.bind_partial(*arguments).arguments
    for name, parameter in signature.parameters.items():
        for junk in JUNK if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) else []:
            if name == "n" or (name in ("distributed", "ignore") and isinstance(junk, int)):
                continue
            call = f"{getattr(function, '__qualname__', function)}({name}={junk!r:.20})"
            try:
                with warnings.catch_warnings(action="ignore"):
                    function(**given | {name: junk})
            except tipe.TipeError:
                pass
            except Exception as error:
                yield f"{call}: {error!r:.80}"
            else:
                if not may_be(junk, parameter.annotation):
                    yield f"{call} is accepted"


def may_be(junk, annotation):
    """Whether a parameter's annotation admits such a value."""
    words = set(re.findall(r"\w+", str(annotation)))
    if any(junk is other for other in MEANINGLESS):
        return junk is int and "Callable" in words
    lists = {"Sequence", "Iterable", "tuple", "list"}
    kinds = {str: {"str"}, float: {"float"}, int: {"int", "float", "bool"}, list: lists, dict: {"Mapping", "Iterable"}}
    return junk is None or bool(words & (kinds.get(type(junk), lists) | {"Any", "_empty"}))


def test_no_wrong_argument_gives_a_plain_python_error():
    assert [failure for function, arguments in calls() for failure in misuses(function, arguments)] == []


def test_no_wrong_argument_of_a_layer_gives_a_plain_python_error():
    needed = {"Conv2d": [2, 1], "Dense": [2], "MaxPool2d": [1], "AvgPool2d": [1], "Normalize": [0, 1], "Pad": [1]}
    needed |= {f"{pool}Pool{axes}d": [1] for pool in ("Max", "Avg") for axes in (1, 3)}
    needed |= {"Conv1d": [2, 1], "Conv3d": [2, 1], "PixelShuffle": [1]}
    needed |= {"ConvTranspose2d": [2, 1], "GroupNorm": [2], "Resize": [3]}
    needed |= {"Reshape": [(-1,)], "Transpose": [(0, 1, 2, 3)], "Residual": [[]], "split": [None, 2], "concat": [None]}
    failures = []
    for name in sorted(set(nn.__all__) - {"Layer", "Symbol", "constant", "noise", "pairwise", "parameter", "where"}):
        kind = getattr(nn, name)

        def build(kind=kind, **arguments):
            if inspect.isfunction(kind):
                key = next(iter(arguments))
                own = arguments[key] is None
                return tipe.Model(
                    lambda x: kind(**arguments | ({key: x if key == "x" else [x]} if own else {})), (2, 4, 4)
                )
            shape = (2, *[4] * getattr(kind, "axes", 2))
            return tipe.Model([nn.Flatten() if kind is nn.Dense else [], kind(**arguments)], shape)

        signature = inspect.signature(kind if inspect.isfunction(kind) else kind.__init__)
        parameters = [parameter for key, parameter in signature.parameters.items() if key != "self"]
        build.__signature__, build.__qualname__ = signature.replace(parameters=parameters), name
        failures += misuses(build, needed.get(name, []))
    assert failures == []
