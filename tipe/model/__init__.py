"""A network with its weights, ready to run."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from tipe.dataset import Dataset, as_dataset
from tipe.dataset.arrays import as_images, class_numbers
from tipe.dataset.scenes import as_scenes
from tipe.engine import Engine
from tipe.errors import ArgumentError, ShapeError, instance, one_of, whole
from tipe.evaluation import Evaluation
from tipe.graph import Graph, class_counts
from tipe.graph.preparation import TILE, Preparation
from tipe.model import decoders, editing, insight, layout, resizing, tiling
from tipe.model.feed import Feed, Images
from tipe.model.patches import SceneFeed
from tipe.model.summary import summarize
from tipe.nn.formula import as_loss
from tipe.nn.symbol import Block, Net, Symbol, apply, pair
from tipe.ops.loss import Loss
from tipe.runtime.runner import Runner
from tipe.runtime.session import Reader
from tipe.support.files import PathLike, as_path
from tipe.tasks import TASKS, Task, task_for, task_of
from tipe.tasks.segment import Segment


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
        self._seed = int(seed)
        self._hold(net.finish(output._name for output in outputs))

    def _hold(self, graph: Graph) -> None:
        self._engine = Engine(graph)
        self._runner = Runner(self._engine)

    @classmethod
    def _of(cls, graph: Graph, seed: int = 0) -> "Model":
        model = cls.__new__(cls)
        model._seed = seed
        model._hold(graph)
        return model

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        return self._of(copy.deepcopy(self._graph), self._seed)

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("a Model is not pickled; write it with tipe.save, and read it with tipe.load")

    def __repr__(self) -> str:
        count = sum(self._graph.array(name).size for name in self._graph.names("parameter"))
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
        counts = class_counts(self._engine.shapes[self._graph.outputs[0]])
        if names is not None and (len(names) != len(set(names)) or len(names) not in counts):
            raise ArgumentError(f"expected {counts[-1]} different class names, found {names!r:.200}")
        self._graph.classes = names

    @property
    def _output_size(self) -> int:
        return math.prod(self._engine.shapes[self._graph.outputs[0]])

    @property
    def task(self) -> str:
        """What it predicts: "classify", "multilabel", "regress" or "segment". `fit` sets it, and it is saved."""
        return task_of(self._graph, self._engine.shapes)

    @task.setter
    def task(self, name: str) -> None:
        self._graph.task = one_of("task", name, TASKS)

    @property
    def preparation(self) -> Preparation | None:
        """How a picture becomes its input, if it takes pictures. `fit` sets it, and it is saved with the model."""
        record = layout.preparation_of(self._graph, self._output_size)
        return dataclasses.replace(record, resize=TILE) if record and self.task == Segment.name else record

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
        """A copy whose last learned layer is a new one, named `head`, for a number of classes or a list of names.

        Where the names add to the model's or take from them, the head keeps what it knows of those that stay.
        """
        count = len(classes) if isinstance(classes, Sequence) else classes
        segments = self.task == Segment.name
        change = decoders.with_classes if segments else editing.replace_head
        model = self._of(change(self._graph, whole("classes", count), whole("seed", seed, 0, 2**63 - 1)), seed)
        model.classes = classes if isinstance(classes, Sequence) else None
        if segments and model.task != Segment.name:  # its new shape does not suggest it
            model.task = Segment.name
        if set(model.classes or ()) != set(self.classes or ()) and self.task != "regress" and not segments:
            editing.carry_classes(self._graph, model._graph)
        return model

    def with_image_size(self, size: int | Sequence[int]) -> "Model":
        """A copy for pictures of another `size`, or (height, width), if its layers allow that."""
        height, width = pair("size", size)
        record = dataclasses.replace(self._picture(), height=height, width=width)
        return self._of(resizing.resized(self._graph, self._engine.shapes, self._picture(), record), self._seed)

    def with_normalization(self, mean: float | Sequence[float], std: float | Sequence[float]) -> "Model":
        """A copy that first applies `nn.Normalize(mean, std)` to its images, as pretrained models often expect."""
        return self._of(editing.normalized(self._graph, mean, std, self._layout), self._seed)

    def with_flip_averaging(self) -> "Model":
        """A copy to deploy, which averages the logits of each image and its mirror image, at twice the cost."""
        return self._of(editing.flip_averaged(self._graph, self._layout), self._seed)

    def predict(self, *inputs: Any) -> Any:
        """The output for any number of samples: an array, or a tuple of them for several outputs."""
        graph = self._engine.graph
        arrays = [as_images(x if graph.batched else [x]) for x in self._inputs(inputs)]
        results = self._runner.outputs(graph.outputs, len(arrays[0]), lambda rows: self._batch(arrays, rows))
        results = results if graph.batched else [result[0] for result in results]
        return tuple(results) if len(results) > 1 else results[0]

    def segment(self, image: Any) -> np.ndarray:
        """The class number of each pixel of one CHW image of any size, which is run as overlapping tiles."""
        if (image := as_images(image)).ndim != 3 or not image.size:
            raise ShapeError(f"expected one image of (channels, height, width), found {image.shape}")
        return tiling.mask_of(self._runner, Segment(self._graph, self._engine.shapes), image)

    def features(self, images: Any) -> np.ndarray:
        """An embedding for each image, as a row: what the head takes."""
        return insight.embeddings(self._runner, *self._reader(images))

    def explain(self, images: Any, classes: Any = None) -> np.ndarray:
        """A Grad-CAM map for each image, from 0 to 1, at the resolution of the network's last picture (7x7 of 224x224).

        It shows what speaks for the predicted class, or for `classes`: one number or name, or one for each image.
        """
        count, read = self._reader(images)
        if classes is None:
            classes = self._task().chosen(self._runner.first_output(count, read))
        classes, names = (
            list(classes) if isinstance(classes, list | tuple | np.ndarray) else [classes] * count,
            self._task().names,
        )
        numbers = [names.index(one_of("class", c, names)) if isinstance(c, str) else c for c in classes]
        if len(numbers) != count:
            raise ArgumentError(f"there are {count:,} images but {len(numbers):,} classes to explain")
        return insight.grad_cam(self._engine, class_numbers(numbers, self._output_size), read)

    def _reader(self, images: Any) -> tuple[int, Reader]:
        """How many images there are, and what gives them as the one input takes them."""
        images = as_images(images)
        fitted = Images(self._graph, self.preparation, Dataset(images, np.zeros(len(images))))
        return len(images), fitted.read

    def predict_files(
        self,
        files: Any,
        *,
        top: int = 3,
        digit: bool | None = None,
        save_inputs: PathLike | None = None,
        explain: PathLike | None = None,
        out: PathLike | None = None,
    ) -> list[dict[str, Any]]:
        """The records that `tipe predict` prints: for pictures, folders of them, data files and PIL images.

        `digit` overrides the preparation's. `save_inputs` is a folder for what the model saw, and `explain` one for
        the same under its Grad-CAM map. Masks and their overlays go to the folder `out`, by default `predicted`.
        """
        return list(
            self.iter_predictions(files, top=top, digit=digit, save_inputs=save_inputs, explain=explain, out=out)
        )

    def iter_predictions(
        self,
        files: Any,
        *,
        top: int = 3,
        digit: bool | None = None,
        save_inputs: PathLike | None = None,
        explain: PathLike | None = None,
        out: PathLike | None = None,
    ) -> Iterator[dict[str, Any]]:
        """`predict_files`, a record at a time, in memory that does not grow with their number."""
        from tipe.model.predicting import Predictor, mask_records  # the readers take time to import
        from tipe.readers.samples import samples

        instance("digit", digit, bool | None, "True, False or None")
        inputs, maps = (None if folder is None else as_path(folder) for folder in (save_inputs, explain))
        if inputs and maps and inputs.resolve() == maps.resolve():
            raise ArgumentError("the inputs and the explanations have the same names, so they need different folders")
        if isinstance(task := self._task(), Segment):
            if inputs or maps or digit:
                raise ArgumentError("a model that segments writes an overlay, and has no other picture to show")
            record = dataclasses.replace(self._picture(False), resize=TILE)
            found = samples(files, lambda: record, lambda images: images.shape[1] == record.channels)
            return mask_records(self._runner, task, found, as_path("predicted" if out is None else out))
        if out is not None:
            raise ArgumentError(f"--out is for masks, but the model's task is {task.name}; see --task")
        predictor = Predictor(self._runner, self.preparation, task, whole("top", top), inputs, maps)
        return predictor.records(samples(files, lambda: self._picture(digit), self._takes))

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
        if isinstance(task, Segment):
            return SceneFeed(self._runner, task, as_scenes(data, task.count), loss)
        return Feed(self._engine, self.preparation, task, data, loss)

    def _inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        names = list(self._graph.inputs)
        if len(names) > 1 and len(inputs) == 1 and isinstance(inputs[0], tuple | list):
            inputs = inputs[0]
        if len(inputs) != len(names):
            raise ShapeError(f"the model takes an array for each of its inputs {names}, but got {len(inputs)}")
        return inputs

    def _batch(self, arrays: Sequence[np.ndarray], rows: slice) -> list[np.ndarray]:
        if len(arrays) > 1 and len({len(array) for array in arrays}) > 1:
            raise ShapeError(f"the inputs hold different numbers of samples: {[len(array) for array in arrays]}")
        pairs = zip(self._graph.inputs, arrays, strict=True)
        return [layout.fitted(self._graph, name, array, rows) for name, array in pairs]
