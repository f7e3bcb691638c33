"""A network with its weights, ready to run."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from tipe.dataset import Dataset, as_dataset
from tipe.dataset.arrays import as_images
from tipe.engine import Engine
from tipe.engine.plan import Job
from tipe.errors import ArgumentError, ShapeError, instance, one_of, whole
from tipe.evaluation import Evaluation
from tipe.graph import Graph
from tipe.graph.preparation import Preparation
from tipe.model import editing, layout
from tipe.model.feed import Feed, Images
from tipe.model.summary import summarize
from tipe.nn.formula import as_loss
from tipe.nn.symbol import Block, Net, Symbol, apply
from tipe.ops.loss import Loss
from tipe.support.files import PathLike, as_path
from tipe.tasks import TASKS, Task, task_for, task_of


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

    @property
    def task(self) -> str:
        """What it predicts: "classify", "multilabel" or "regress". `fit` sets it, and it is saved with the model."""
        return task_of(self._graph, self._engine.shapes)

    @task.setter
    def task(self, name: str) -> None:
        self._graph.task = one_of("task", name, TASKS)

    @property
    def preparation(self) -> Preparation | None:
        """How a picture becomes its input, if it takes pictures. `fit` sets it, and it is saved with the model."""
        return layout.preparation_of(self._graph, self._output_size)

    @preparation.setter
    def preparation(self, record: Preparation) -> None:
        instance("preparation", record, Preparation, "a tipe.Preparation")
        self._graph.preparation = record._checked(next(iter(self._graph.inputs.values())))

    def _task(self, name: str | None = None) -> Task:
        return TASKS[name or self.task](self._graph, self._engine.shapes)

    def _picture(self, digit: bool | None = None) -> Preparation:
        """The preparation of a model that must take pictures."""
        instance("digit", digit, bool | None, "True, False or None")
        if len(self._graph.inputs) > 1 or not (record := self.preparation):
            raise ShapeError(f"the model does not take pictures: its input has the shape {self.input_shape}")
        return record if digit is None else dataclasses.replace(record, digit=digit)

    @property
    def _layout(self) -> str:
        self._inputs([None])
        return record.layout if (record := self.preparation) else "NCHW"

    def parameters(self) -> dict[str, np.ndarray]:
        """The learned arrays, by name. They are live views: write into one, and the model changes."""
        return self._views("parameter")

    def statistics(self) -> dict[str, np.ndarray]:
        """BatchNorm's running means and variances, by name, as live views."""
        return self._views("statistic")

    def _views(self, role: str) -> dict[str, np.ndarray]:
        values = self._engine.lend()
        return {name: self._graph.array(name, values) for name in self._graph.names(role)}

    def summary(self, batch_size: int = 64) -> str:
        """A table of the layers with their shapes, parameters and FLOPs, and the memory planned for a batch."""
        return summarize(self._engine, whole("batch_size", batch_size))

    def with_head(self, classes: int | Sequence[str], *, seed: int = 0) -> "Model":
        """A copy whose last learned layer is a new one, named `head`, for a number of classes or a list of names."""
        count = len(classes) if isinstance(classes, Sequence) else classes
        model = self._of(
            editing.replace_head(self._graph, whole("classes", count), whole("seed", seed, 0, 2**63 - 1)), seed
        )
        model.classes = classes if isinstance(classes, Sequence) else None
        return model

    def with_normalization(self, mean: float | Sequence[float], std: float | Sequence[float]) -> "Model":
        """A copy that first applies `nn.Normalize(mean, std)` to its images, as pretrained models often expect."""
        return self._of(editing.normalized(self._graph, mean, std, self._layout), self._seed)

    def with_flip_averaging(self) -> "Model":
        """A copy to deploy, which averages the logits of each image and its mirror image, at twice the cost."""
        return self._of(editing.flip_averaged(self._graph, self._layout), self._seed)

    def predict(self, *inputs: Any) -> Any:
        """The output for any number of samples: an array, or a tuple of them for several outputs."""
        graph = self._graph
        arrays = [as_images(x if graph.batched else [x]) for x in self._inputs(inputs)]
        count = len(arrays[0])
        self._batch(arrays, slice(0))  # checks the shapes, even of no samples
        results = [np.empty((count, *self._engine.shapes[name]), np.float32) for name in graph.outputs]
        for rows, plan in self._engine.sweep(Job(graph.outputs), range(count), lambda rows: self._batch(arrays, rows)):
            for result, output in zip(results, plan.outputs, strict=True):
                result[rows] = output
        results = results if graph.batched else [result[0] for result in results]
        return tuple(results) if len(results) > 1 else results[0]

    def predict_files(
        self, files: Any, *, top: int = 3, digit: bool | None = None, save_inputs: PathLike | None = None
    ) -> list[dict[str, Any]]:
        """The records that `tipe predict` prints: for pictures, folders of them, data files and PIL images.

        `digit` overrides the preparation's. `save_inputs` is a folder for what the model saw.
        """
        return list(self.iter_predictions(files, top=top, digit=digit, save_inputs=save_inputs))

    def iter_predictions(
        self, files: Any, *, top: int = 3, digit: bool | None = None, save_inputs: PathLike | None = None
    ) -> Iterator[dict[str, Any]]:
        """`predict_files`, a record at a time, in memory that does not grow with their number."""
        from tipe.model.predicting import records  # the readers take time to import
        from tipe.readers.samples import samples

        instance("digit", digit, bool | None, "True, False or None")
        found = samples(files, lambda: self._picture(digit), self._takes)
        folder = None if save_inputs is None else as_path(save_inputs)
        return records(self._engine, self.preparation, self._task(), found, whole("top", top), folder)

    def _takes(self, images: np.ndarray) -> bool:
        """Whether NCHW images fit the input as they are."""
        try:
            Images(self._graph, self.preparation, Dataset(images[:1], [0]))
        except ShapeError:
            return False
        return True

    def evaluate(self, data: Dataset | tuple[Any, Any], *, loss: Loss | Callable[..., Any] | None = None) -> Evaluation:
        """The task's metrics and the loss on a data set, whose classes are matched to the model's by name."""
        data = as_dataset(data, "the data to evaluate")
        loss = None if loss is None else as_loss(loss, self._task().shape)
        task = self._task(task_for(data, loss, self._output_size, self.task))
        feed = self._feed(data, task, loss := loss or task.loss)
        loss = loss._for(feed.labels, task.size)
        return feed.conclude(loss, feed.measure(loss, range(len(data))))

    def _feed(self, data: Dataset, task: Task, loss: Loss) -> Feed:
        return Feed(self._engine, self.preparation, task, data, loss)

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
