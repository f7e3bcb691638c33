"""A network with its weights, ready to run."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from tipe.dataset import Dataset, as_dataset, as_images, match_classes
from tipe.engine import Engine
from tipe.engine.plan import Job, Plan
from tipe.errors import ArgumentError, DataError, ShapeError, instance, whole
from tipe.evaluation import Evaluation
from tipe.graph import Graph
from tipe.model import layout
from tipe.model.head import flip_averaged, normalized, replace_head, scores_of
from tipe.model.summary import summarize
from tipe.nn.symbol import Block, Net, Symbol, apply
from tipe.ops.loss import CrossEntropy, Loss

CHUNK = 64  # samples that `predict` and `evaluate` run at a time


class Model:
    """A network built from `layers`: a list of layers, or a function of one symbol for each input.

    `input_shape` is one sample's shape, or a list of shapes for several inputs. `seed` decides the
    first weights, and is the default seed for training.
    """

    def __init__(self, layers: Block, input_shape: Sequence[Any], *, seed: int = 0) -> None:
        if not isinstance(input_shape, tuple | list) or not input_shape:
            raise ArgumentError(f"input_shape must be a shape such as (1, 28, 28), not {input_shape!r}")
        shapes = input_shape if all(isinstance(shape, tuple | list) for shape in input_shape) else [input_shape]
        net = Net(whole("seed", seed, 0, 2**63 - 1))
        names = ["input"] if len(shapes) == 1 else [f"input{i + 1}" for i in range(len(shapes))]
        inputs = [
            Symbol(net, net.input(name, tuple(whole("each size in input_shape", size) for size in shape)))
            for name, shape in zip(names, shapes, strict=True)
        ]
        result = apply(layers, *inputs)
        outputs = result if isinstance(result, tuple | list) else [result]
        if not all(isinstance(output, Symbol) and output._net is net for output in outputs):
            raise ArgumentError(f"the layers must give one or more of this model's symbols, not {result!r:.80}")
        self._engine, self._seed = Engine(net.finish(output._name for output in outputs)), int(seed)

    @classmethod
    def _of(cls, graph: Graph, seed: int = 0) -> "Model":
        model = cls.__new__(cls)
        model._engine, model._seed = Engine(graph), seed
        return model

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        return self._of(copy.deepcopy(self._graph), self._seed)

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("a Model is not pickled; write it with tipe.save, and read it with tipe.load")

    def __repr__(self) -> str:
        count = sum(array.size for array in self.parameters().values())
        return f"Model({self.input_shape} -> {self.output_shape}, {count:,} parameters)"

    @property
    def _graph(self) -> Graph:
        return self._engine.graph

    @property
    def input_shape(self) -> Any:
        """One sample's shape, or a list of shapes if there are several inputs."""
        shapes = list(self._graph.inputs.values())
        return shapes if len(shapes) > 1 else shapes[0]

    @property
    def output_shape(self) -> Any:
        """The shape of one sample's output, or a list of shapes if there are several outputs."""
        shapes = [self._engine.shapes[name] for name in self._graph.outputs]
        return shapes if len(shapes) > 1 else shapes[0]

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each output, if known. `fit` sets them from the data, and they are saved with the model."""
        return self._graph.classes

    @classes.setter
    def classes(self, names: Sequence[str] | None) -> None:
        instance("classes", names, Iterable | None, "a list of names")
        names = None if names is None else tuple(map(str, names))
        if names is not None and not len(names) == len(set(names)) == self._output_size:
            raise ArgumentError(f"expected {self._output_size} different class names, found {names!r:.200}")
        self._graph.classes = names

    @property
    def _output_size(self) -> int:
        return math.prod(self._engine.shapes[self._graph.outputs[0]])

    def parameters(self) -> dict[str, np.ndarray]:
        """The learned arrays, by name. They are live views: write into one, and the model changes."""
        return {name: self._graph.array(name) for name in self._graph.names("parameter")}

    def statistics(self) -> dict[str, np.ndarray]:
        """BatchNorm's running means and variances, by name, as live views."""
        return {name: self._graph.array(name) for name in self._graph.names("statistic")}

    def summary(self, batch_size: int = 64) -> str:
        """A table of the layers with their shapes, parameters and FLOPs, and the memory planned for a batch."""
        return summarize(self._engine, whole("batch_size", batch_size))

    def with_head(self, classes: int | Sequence[str], *, seed: int = 0) -> "Model":
        """A copy whose last learned layer is a new one, named `head`, for a number of classes or a list of names."""
        count = len(classes) if isinstance(classes, Sequence) else classes
        model = self._of(replace_head(self._graph, whole("classes", count), whole("seed", seed, 0, 2**63 - 1)), seed)
        model.classes = classes if isinstance(classes, Sequence) else None
        return model

    def with_normalization(self, mean: float | Sequence[float], std: float | Sequence[float]) -> "Model":
        """A copy that first applies `nn.Normalize(mean, std)` to its images, as pretrained models often expect."""
        self._inputs([None])
        return self._of(normalized(self._graph, mean, std), self._seed)

    def with_flip_averaging(self) -> "Model":
        """A copy to deploy, which averages the logits of each image and its mirror image, at twice the cost."""
        self._inputs([None])
        return self._of(flip_averaged(self._graph), self._seed)

    def predict(self, *inputs: Any) -> Any:
        """The output for any number of samples: an array, or a tuple of them for several outputs."""
        graph = self._graph
        arrays = [as_images(x if graph.batched else [x]) for x in self._inputs(inputs)]
        count = len(arrays[0])
        self._batch(arrays, slice(0))  # checks the shapes, even of no samples
        results = [np.empty((count, *self._engine.shapes[name]), np.float32) for name in graph.outputs]
        for rows, plan in self._sweep(Job(graph.outputs), count, lambda rows: self._batch(arrays, rows)):
            for result, output in zip(results, plan.outputs, strict=True):
                result[rows] = output
        results = results if graph.batched else [result[0] for result in results]
        return tuple(results) if len(results) > 1 else results[0]

    def evaluate(self, data: Dataset | tuple[Any, Any], *, loss: Loss | None = None) -> Evaluation:
        """Accuracy, loss and per-class figures on a data set, whose classes are matched to the model's by name."""
        data, loss = as_dataset(data, "the data to evaluate"), loss or CrossEntropy()
        if not isinstance(loss, Loss):
            raise ArgumentError(f"loss must be one such as tipe.CrossEntropy(), not {loss!r}")
        job = Job((scores_of(self._engine.graph, self._engine.shapes, loss),), loss)
        labels, size = self._labels(data, job), self._output_size
        predictions, confidence = np.empty(len(data), np.int64), np.empty(len(data), np.float32)
        total = hits = 0.0
        for rows, plan in self._sweep(
            job, len(data), lambda rows: [self._images(data, rows), loss._targets(labels[rows], size)]
        ):
            scores = plan.outputs[0].reshape(-1, size)
            total += float(plan.losses.sum(dtype=np.float64))
            hits += loss._hits(scores, labels[rows])
            predictions[rows] = scores.argmax(axis=1)
            with np.errstate(invalid="ignore"):
                confidence[rows] = 1 / np.exp(scores - scores.max(axis=1, keepdims=True)).sum(axis=1)
        names = self.classes or (data.classes if data.classes and len(data.classes) == size else None)
        classes = names or tuple(map(str, range(size)))
        return Evaluation(hits / len(data), total / loss._mass(labels), classes, labels, predictions, confidence)

    def _inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        names = list(self._graph.inputs)
        if len(names) > 1 and len(inputs) == 1 and isinstance(inputs[0], tuple | list):
            inputs = inputs[0]
        if len(inputs) != len(names):
            raise ShapeError(f"the model takes an array for each of its inputs {names}, but got {len(inputs)}")
        return inputs

    def _batch(self, arrays: Sequence[np.ndarray], rows: slice) -> list[np.ndarray]:
        if len({len(array) for array in arrays}) > 1:
            raise ShapeError(f"the inputs hold different numbers of samples: {[len(array) for array in arrays]}")
        pairs = zip(self._graph.inputs, arrays, strict=True)
        return [layout.fitted(self._graph, name, array, rows) for name, array in pairs]

    def _images(self, data: Dataset, rows: Any) -> np.ndarray:
        self._inputs([data])
        return layout.fitted(self._graph, next(iter(self._graph.inputs)), data.read(rows), from_nchw=True)

    def _numbered(self, data: Dataset) -> np.ndarray:
        """The data's labels, as the model numbers its classes."""
        if data.classes:
            places = match_classes(data.classes, self.classes or tuple(map(str, range(self._output_size))))
            if places is not None:
                return places[data.labels]
            if self.classes:
                unknown = [name for name in data.classes if name not in self.classes]
                raise DataError(f"the model does not know the classes {unknown!r:.300}; it has {self.classes!r:.300}")
        return data.labels

    def _labels(self, data: Dataset, job: Job) -> np.ndarray:
        assert job.loss
        return job.loss._check(self._numbered(data), self._engine.shapes[job.outputs[0]])

    def _logits(self, images: np.ndarray) -> np.ndarray:
        """What lies under any trailing softmax, for NCHW images."""
        job = Job((scores_of(self._graph, self._engine.shapes, CrossEntropy()),))
        data = Dataset(images, np.zeros(len(images)))
        chunks = self._sweep(job, len(data), lambda rows: [self._images(data, rows)])
        return np.concatenate([plan.outputs[0].reshape(-1, self._output_size).copy() for _, plan in chunks])

    def _sweep(self, job: Job, count: int, read: Callable[[slice], list[np.ndarray]]) -> Iterator[tuple[slice, Plan]]:
        """Run `count` samples a chunk at a time, in memory that does not grow with them."""
        chunk, plan = CHUNK if self._engine.largest < 2**21 else 16, None
        with self._engine.lock:
            for start in range(0, count, chunk):
                rows = slice(start, min(start + chunk, count))
                if plan is None or plan.samples != rows.stop - start:
                    plan = self._engine.plan(job, rows.stop - start)
                    plan.stages["setup"].run()
                plan.run(read(rows), range(start, rows.stop))
                yield rows, plan
