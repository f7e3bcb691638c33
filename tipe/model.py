"""A network with its weights, ready to run."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from tipe.data.arrays import as_images, class_numbers, names_in
from tipe.data.dataset import Dataset, as_dataset
from tipe.errors import ArgumentError, ShapeError, instance, one_of, pair, real, whole
from tipe.evaluation import Evaluation
from tipe.graph import Graph, class_counts
from tipe.graph.preparation import Preparation
from tipe.network import Images, Network, editing, insight, resizing
from tipe.network.summary import summarize
from tipe.nn.formula import as_loss
from tipe.nn.symbol import Block, Net, Symbol, apply
from tipe.ops.loss import Loss
from tipe.support.files import PathLike, as_path
from tipe.support.text import escaped, listed, paragraph
from tipe.tasks import task_of
from tipe.tasks.feed import Feed
from tipe.tasks.guess import task_for, task_named, task_of_network
from tipe.tasks.records import PredictOptions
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
        if not all(isinstance(output, Symbol) and output.net is net for output in outputs):
            raise ArgumentError(f"the layers must give one or more of this model's symbols, not {result!r:.80}")
        self.network = Network(net.finish(output.name for output in outputs), int(seed))  # internal, as `of` is

    @classmethod
    def of(cls, network: Graph | Network, seed: int = 0) -> "Model":
        """The face of a network."""
        model = cls.__new__(cls)
        model.network = network if isinstance(network, Network) else Network(network, seed)
        return model

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        return self._with(copy.deepcopy(self._graph))

    def _with(self, graph: Graph) -> "Model":
        return self.of(graph, self.network.seed)

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("a Model is not pickled; write it with tipe.save, and read it with tipe.load")

    def __repr__(self) -> str:
        count = sum(self._graph.array(name).size for name in self._graph.names("parameter"))
        return f"Model({self.input_shape} -> {self.output_shape}, {count:,} parameters)"

    def _repr_html_(self) -> str:
        facts = f"{self!r}, to {self.task}" + (f": {listed(self.classes)}" if self.classes else "")
        layers = "\n".join(map(escaped, self.summary().splitlines()))
        return f"{paragraph(facts)}<details><summary>Layers</summary><pre>{layers}</pre></details>"

    @property
    def _graph(self) -> Graph:
        return self.network.graph

    @property
    def input_shape(self) -> Any:
        """One sample's shape, or a list of shapes if there are several inputs."""
        shapes = list(self._graph.inputs.values())
        return shapes if len(shapes) > 1 else shapes[0]

    @property
    def output_shape(self) -> Any:
        """The shape of one sample's output, or a list of shapes if there are several outputs."""
        shapes = [self.network.shapes[name] for name in self._graph.outputs]
        return shapes if len(shapes) > 1 else shapes[0]

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each output, if known. `fit` sets them from the data, and they are saved with the model."""
        return self._graph.classes

    @classes.setter
    def classes(self, names: Sequence[str] | None) -> None:
        names = names_in("classes", names)
        counts = class_counts(self._graph.nodes, self.network.shapes, self._graph.outputs[0])
        if names is not None and (len(names) != len(set(names)) or len(names) not in counts):
            raise ArgumentError(f"expected {counts[-1]} different class names, found {names!r:.200}")
        self._graph.classes = names

    @property
    def task(self) -> str:
        """The name of what it predicts, such as "classify". `fit` sets it, and it is saved with the model."""
        return task_of_network(self.network).name

    @task.setter
    def task(self, name: str) -> None:
        self._graph.task = task_named(name).name

    @property
    def preparation(self) -> Preparation | None:
        """How a picture becomes its input, if it takes pictures. `fit` sets it, and it is saved with the model."""
        return task_of_network(self.network).preparation_of(self.network)

    @preparation.setter
    def preparation(self, record: Preparation) -> None:
        instance("preparation", record, Preparation, "a tipe.Preparation")
        self._graph.preparation = record.checked(self.network.input_shape)

    def parameters(self) -> dict[str, np.ndarray]:
        """The learned arrays, by name. They are live views: write into one, and the model changes."""
        return self._views("parameter")

    def statistics(self) -> dict[str, np.ndarray]:
        """BatchNorm's running means and variances, by name, as live views."""
        return self._views("statistic")

    def _views(self, role: str) -> dict[str, np.ndarray]:
        values = self.network.engine.lend()
        return {name: self._graph.array(name, values) for name in self._graph.names(role)}

    def summary(self, batch_size: int = 64) -> str:
        """A table of the layers with their shapes, parameters and FLOPs, and the memory planned for a batch."""
        return summarize(self.network.engine, whole("batch_size", batch_size))

    def with_head(self, classes: int | Sequence[str], *, seed: int = 0) -> "Model":
        """A copy whose last learned layer is a new one, named `head`, for a number of classes or a list of names.

        Where the names add to the model's or take from them, the head keeps what it knows of those that stay.
        """
        if isinstance(classes, str):
            raise ArgumentError(f"classes must be a number or a list of names, such as [{classes!r}], not one string")
        names = names_in("classes", classes) if isinstance(classes, Sequence | np.ndarray) else None
        count = whole("classes", classes if names is None else len(names))
        task, seed = task_of_network(self.network), whole("seed", seed, 0, 2**63 - 1)
        model = self.of(task.with_head(self.network, names or count, seed))
        model.classes = names  # which checks them
        return model

    def with_image_size(self, size: int | Sequence[int]) -> "Model":
        """A copy for pictures of another `size`, or (height, width), if its layers allow that."""
        height, width = pair("size", size)
        old = task_of_network(self.network).pictures_for(self.network)
        new = dataclasses.replace(old, height=height, width=width)
        graph = resizing.resized(self._graph, self.network.shapes, old, new)
        graph.card = dataclasses.replace(graph.card, familiarity=None)  # every picture looks different at another size
        return self._with(graph)

    def with_normalization(self, mean: float | Sequence[float], std: float | Sequence[float]) -> "Model":
        """A copy that first applies `nn.Normalize(mean, std)` to its images, as pretrained models often expect."""
        return self._with(editing.normalized(self._graph, mean, std, self.network.layout))

    def with_flip_averaging(self) -> "Model":
        """A copy to deploy, which averages the logits of each image and its mirror image, at twice the cost."""
        return self._with(editing.flip_averaged(self._graph, self.network.layout))

    def predict(self, *inputs: Any) -> Any:
        """The output for any number of samples: an array, or a tuple of them for several outputs."""
        network, graph = self.network, self._graph
        arrays = network.arrays_of(inputs, is_one=not graph.batched)
        results = network.outputs(graph.outputs, len(arrays[0]), lambda rows: network.batch(arrays, rows))
        results = results if graph.batched else [result[0] for result in results]
        return tuple(results) if len(results) > 1 else results[0]

    def segment(self, image: Any) -> np.ndarray:
        """The class number of each pixel of one CHW image of any size, which is run as overlapping tiles."""
        if (image := as_images(image)).ndim != 3 or not image.size:
            raise ShapeError(f"expected one image of (channels, height, width), found {image.shape}")
        return Segment(self.network).mask_of(image)

    def features(self, images: Any) -> np.ndarray:
        """An embedding for each image of an array or a Dataset, as a row: what the head takes."""
        return insight.embeddings(self.network, Images.of(self.network, images))

    def explain(self, images: Any, classes: Any = None) -> np.ndarray:
        """A Grad-CAM map for each image, from 0 to 1, at the resolution of the network's last picture (7x7 of 224x224).

        It shows what speaks for the predicted class, or for `classes`: one number or name, or one for each image.
        """
        task, images = task_of(self.network), Images.of(self.network, images)
        if classes is None:
            classes = task.chosen(self.network.first_output(len(images), images.read))
        classes = list(classes) if isinstance(classes, list | tuple | np.ndarray) else [classes] * len(images)
        numbers = [task.names.index(one_of("class", c, task.names)) if isinstance(c, str) else c for c in classes]
        if len(numbers) != len(images):
            raise ArgumentError(f"there are {len(images):,} images but {len(numbers):,} classes to explain")
        return insight.grad_cam(self.network.engine, class_numbers(numbers, task.size), images)

    def predict_files(
        self,
        files: Any,
        *,
        top: int = 3,
        digit: bool | None = None,
        save_inputs: PathLike | None = None,
        explain: PathLike | None = None,
        out: PathLike | None = None,
        threshold: float | None = None,
    ) -> list[dict[str, Any]]:
        """The records that `tipe predict` prints: for pictures, folders of them, data files and PIL images.

        `digit` overrides the preparation's. `save_inputs` is a folder for what the model saw, and `explain` one for
        the same under its Grad-CAM map. Masks and their overlays go to the folder `out`, by default `predicted`.
        `threshold` overrides the stored ones; below it, a classifier says "unsure".
        """
        return list(
            self.iter_predictions(
                files, top=top, digit=digit, save_inputs=save_inputs, explain=explain, out=out, threshold=threshold
            )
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
        threshold: float | None = None,
    ) -> Iterator[dict[str, Any]]:
        """`predict_files`, a record at a time, in memory that does not grow with their number."""
        instance("digit", digit, bool | None, "True, False or None")
        inputs, maps, masks = (None if folder is None else as_path(folder) for folder in (save_inputs, explain, out))
        if inputs and maps and inputs.resolve() == maps.resolve():
            raise ArgumentError("the inputs and the explanations have the same names, so they need different folders")
        threshold = None if threshold is None else real("threshold", threshold, 0, 1, "[]")
        options = PredictOptions(whole("top", top), digit, inputs, maps, masks, threshold)
        return task_of(self.network).predict(files, options)

    def evaluate(self, data: Dataset | tuple[Any, Any], *, loss: Loss | Callable[..., Any] | None = None) -> Evaluation:
        """The task's metrics and the loss on a data set, whose classes are matched to the model's by name."""
        feed = feed_for(self.network, data, loss)
        return feed.conclude(feed.measure(range(len(feed))))


def feed_for(network: Network, data: Any, loss: Loss | Callable[..., Any] | None = None) -> Feed:
    """To measure a network on, by default with its task's loss."""
    data = as_dataset(data, "the data to evaluate")
    loss = None if loss is None else as_loss(loss, network.output_shape)
    task = task_for(data, network, loss)(network)
    return task.feed(data, loss or task.default_loss())
