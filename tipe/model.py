"""`Model`: a network with its weights, ready to run."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tipe import checkpoint
from tipe.data.arrays import as_images, class_numbers, names_in
from tipe.data.batches import batches_of
from tipe.data.dataset import Dataset, as_dataset
from tipe.data.options import Expectations
from tipe.errors import ArgumentError, ShapeError, check_choice, check_float, check_int, check_pair, check_type
from tipe.evaluation import Evaluation
from tipe.graph import Graph, class_counts
from tipe.graph.preparation import Preparation
from tipe.network import Images, Network, building, editing, insight, state_dict
from tipe.network.summary import summarize
from tipe.nn.formula import as_loss
from tipe.nn.layer import Block
from tipe.nn.symbol import Symbol
from tipe.support.files import PathLike, as_path
from tipe.support.records import LARGEST_INT
from tipe.support.text import escaped, listed, paragraph
from tipe.tasks import outputs, predictor_of, task_of
from tipe.tasks.feed import Feed
from tipe.tasks.guess import task_for, task_named
from tipe.tasks.outputs import LossArgument
from tipe.tasks.records import PredictOptions
from tipe.tasks.segment import SEGMENT, tiling


class Model:
    """A network with its weights.

    Args:
        layers: A list of layers, or a function that takes one symbol for each input and returns the outputs. Another
            model may be used as a layer, and then shares its weights with this one.
        input_shape: The shape of one sample, such as (1, 28, 28); or a list of shapes, for several inputs.
        seed: Decides the first weights, and is the default seed for training.

    Example:
        >>> model = tipe.Model([nn.Conv2d(8, 3), nn.ReLU(), nn.Flatten(), nn.Dense(10)], (1, 28, 28))
        >>> model.predict(np.zeros((5, 1, 28, 28), np.float32)).shape
        (5, 10)
    """

    def __init__(self, layers: Block, input_shape: Sequence[Any], *, seed: int = 0) -> None:
        """Build the graph by applying the layers to a symbol, or placeholder, for each input.

        `input_shape` is one sample's shape, or a list of shapes for several inputs. `seed` decides the first weights.
        """
        if not isinstance(input_shape, tuple | list) or not input_shape:
            raise ArgumentError(f"input_shape must be a shape such as (1, 28, 28), not {input_shape!r}")
        shapes = input_shape if all(isinstance(shape, tuple | list) for shape in input_shape) else [input_shape]
        seed = check_int("seed", seed, 0, LARGEST_INT)
        sizes = [tuple(check_int("each size in input_shape", size) for size in shape) for shape in shapes]
        graph = building.build_graph(layers, sizes, seed)
        self.network = Network(graph, seed, building.Blueprint(layers, len(graph.nodes)))  # internal

    def __call__(self, *inputs: Symbol, training: bool | None = None) -> Any:
        """Apply the model to symbols, with its own live weights: in an objective, or as a block of another model.

        Args:
            *inputs: A symbol for each input. Images may have another size, if `with_image_size` allows that.
            training: Whether Dropout is on, and BatchNorm uses the batch's statistics. By default, that is so in the
                steps of a trainer that trains this model. A model that the trainer was not given never changes.

        Returns:
            A symbol, or a tuple of them if the model has several outputs. A detector gives the two maps that its boxes
            are decoded from.

        Example:
            >>> encoder = tipe.Model([nn.Flatten(), nn.Dense(8)], (1, 28, 28))
            >>> siamese = tipe.Model(lambda a, b: abs(encoder(a) - encoder(b)).sum(), [(1, 28, 28)] * 2)
            >>> list(siamese.parameters())
            ['model1.dense1.weight', 'model1.dense1.bias']
        """
        check_type("training", training, bool | None, "True, False or None")
        if not all(isinstance(x, Symbol) for x in inputs):
            raise ArgumentError("a model is called on symbols; to run it on arrays, use model.predict")
        graph = self._graph
        if len(inputs) != len(graph.inputs):
            raise ShapeError(f"{self!r} takes {len(graph.inputs)} input(s), but is called on {len(inputs)}")
        shapes = [x.shape for x in inputs]
        expected = list(graph.inputs.values())
        if len(inputs) == 1 and len(shapes[0]) == 3 and shapes != expected and len(expected[0]) == 3:
            size = shapes[0][:2] if self.network.layout == "NHWC" else shapes[0][1:]
            graph = self.with_image_size(size)._graph.sharing_weights_with(graph)
        for x, wanted in zip(inputs, graph.inputs.values(), strict=True):
            if x.shape != wanted:
                raise ShapeError(f"{self!r} takes samples of the shape {wanted}, but {x.name!r} has {x.shape}")
        net = inputs[0].net
        called_graph = self._graph
        net.freshness_checks.append(lambda: self._graph is called_graph)
        names = [inputs[0].operand(x, "a model").name for x in inputs]
        results = [Symbol(net, name) for name in net.add_graph(building.with_raw_outputs(graph), names, training)]
        return tuple(results) if len(results) > 1 else results[0]

    @classmethod
    def of(cls, network: Graph | Network, seed: int = 0) -> "Model":
        """Wrap an existing network or graph in a Model, without copying it. This is not part of the public API.

        `seed` is used only for a graph, to record which seed its initial weights were drawn from.
        """
        model = cls.__new__(cls)  # which skips __init__, as there are no layers to build
        model.network = network if isinstance(network, Network) else Network(network, seed)
        return model

    def __deepcopy__(self, memo: dict[int, object]) -> "Model":
        return self._with_graph(copy.deepcopy(self._graph))

    def __reduce__(self) -> tuple[Callable[[bytes, int], "Model"], tuple[bytes, int]]:
        """Let `pickle`, `copy` and `multiprocessing` carry the model as the bytes of its .tipe file."""
        with self.network.engine.lock:
            return model_from_bytes, (checkpoint.to_bytes(self._graph), self.network.seed)

    def __repr__(self) -> str:
        count = sum(self._graph.array(name).size for name in self._graph.names("parameter"))
        return f"Model({self.input_shape} -> {self.output_shape}, {count:,} parameters)"

    def _repr_html_(self) -> str:
        """Return the HTML that a notebook shows: a line about the model, and a table of its layers that unfolds."""
        facts = f"{self!r}, to {self.task}" + (f": {listed(self.classes)}" if self.classes else "")
        layers = "\n".join(map(escaped, self.summary().splitlines()))
        return f"{paragraph(facts)}<details><summary>Layers</summary><pre>{layers}</pre></details>"

    @property
    def _graph(self) -> Graph:
        """The network's graph, which holds its layers, its weights and what is saved with them."""
        return self.network.graph

    def _with_graph(self, graph: Graph) -> "Model":
        """Return a model of another graph, with this one's seed."""
        return self.of(graph, self.network.seed)

    @property
    def input_shape(self) -> Any:
        """The shape of one sample, or a list of shapes if there are several inputs."""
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
        """Set the class names, which must be distinct and one for each class. None removes them."""
        names = names_in("classes", names)
        # An output of (channels, height, width) may have a name for each value, or for each channel.
        counts = class_counts(self._graph.nodes, self.network.shapes, self._graph.outputs[0])
        if names is not None and (len(names) != len(set(names)) or len(names) not in counts):
            raise ArgumentError(f"expected {counts[-1]} different class names, found {names!r:.200}")
        self._graph.classes = names

    @property
    def task(self) -> str:
        """The name of what the model predicts, such as "classify". `fit` sets it, and it is saved with the model."""
        return task_of(self.network).name

    @task.setter
    def task(self, name: str) -> None:
        """Set the task by its name, such as "classify", or refuse an unknown one."""
        self._graph.task = task_named(name).name

    @property
    def preparation(self) -> Preparation | None:
        """How an image becomes the model's input, if it takes images. `fit` sets it, and it is saved with the model."""
        return task_of(self.network).predictor.preparation_of(self.network)

    @preparation.setter
    def preparation(self, preparation: Preparation) -> None:
        """Set how an image becomes the model's input, after checking that the result has the input's shape."""
        check_type("preparation", preparation, Preparation, "a tipe.Preparation")
        self._graph.preparation = preparation.checked(self.network.input_shape)

    @property
    def expectations(self) -> Expectations:
        """The facts that `tipe.data` needs to read data for this model. This is not part of the public API."""
        graph = self._graph
        return Expectations(
            task=self.task,
            states_task=graph.task is not None,  # or else it was guessed from the last layers
            classes=graph.classes,
            input_shape=self.network.input_shape,
            output_size=self.network.output_size,
            preparation=self.preparation if len(graph.inputs) == 1 else None,
            reading=graph.card.reading,  # how the training labels were read
            trained_on=graph.card.trained_on,  # which images the model was trained on
        )

    def parameters(self) -> dict[str, np.ndarray]:
        """Return the learned arrays by name. They are live views: write into one, and the model changes."""
        return self._views("parameter")

    def statistics(self) -> dict[str, np.ndarray]:
        """Return BatchNorm's running means and variances by name, as live views."""
        return self._views("statistic")

    def _views(self, role: str) -> dict[str, np.ndarray]:
        """Return, by name, a writable view of each stored tensor whose `role` is "parameter" or "statistic"."""
        return {name: self._graph.lend(name) for name in self._graph.names(role)}

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return a copy of each parameter and running statistic by name, in the shapes that PyTorch gives them.

        Example:
            >>> model = tipe.Model([nn.Conv2d(8, 3, name="conv"), nn.GroupNorm(2, name="norm")], (3, 32, 32))
            >>> {name: array.shape for name, array in model.state_dict().items()}
            {'conv.weight': (8, 3, 3, 3), 'conv.bias': (8,), 'norm.weight': (8,), 'norm.bias': (8,)}
        """
        with self.network.engine.lock:
            return state_dict.state_of(self._graph)

    def load_state_dict(self, arrays: Mapping[str, Any], *, strict: bool = True) -> None:
        """Copy weights into the model, in place. If any does not fit, nothing is changed.

        Args:
            arrays: Arrays or PyTorch tensors by name, as `state_dict` gives them in tipe or in PyTorch.
            strict: Whether the names must all match. With False, those that only one side has are passed over.

        Raises:
            ShapeError: A name or a shape does not match. The message says which.
        """
        check_type("arrays", arrays, Mapping, "a dict of arrays by name")
        check_type("strict", strict, bool, "True or False")
        with self.network.engine.lock:
            state_dict.load_state(self._graph, arrays, strict)
        self.network.drop_calibration()  # which was fitted to the old weights

    def summary(self, batch_size: int = 64) -> str:
        """Describe the layers.

        Args:
            batch_size: The batch size for which the memory that training takes is worked out.

        Returns:
            A table of the layers with their shapes, parameters and FLOPs, and the memory that training takes.
        """
        return summarize(self.network.engine, check_int("batch_size", batch_size))

    def with_head(self, classes: int | Sequence[str] | Block, *, seed: int = 0) -> "Model":
        """Replace the last learned layer by a new one, which is named `head`.

        Args:
            classes: The number of classes, or their names. If the names are not the same set as `self.classes`, each
                class that is in both keeps its weights. Or layers of your own, which get the old head's input.
            seed: Decides the new weights.

        Returns:
            A new model. This one is unchanged.

        Example:
            >>> tipe.zoo.lenet5().with_head(["cat", "dog"]).output_shape
            (2,)
        """
        if isinstance(classes, str):
            raise ArgumentError(f"classes must be a number or a list of names, such as [{classes!r}], not one string")
        seed = check_int("seed", seed, 0, LARGEST_INT)
        if callable(classes) or (isinstance(classes, Sequence) and not all(map(np.isscalar, classes))):
            return self.of(editing.with_head_of_layers(self._graph, classes, seed), seed)
        names = names_in("classes", classes) if isinstance(classes, Sequence | np.ndarray) else None
        count = check_int("classes", classes if names is None else len(names))
        model = self.of(task_of(self.network).head.replaced(self.network, names or count, seed))
        model.classes = names  # which checks them
        return model

    def with_outputs(self, *layers: str) -> "Model":
        """Make a model that gives the activations of some layers, and shares this one's weights.

        Args:
            *layers: The layers' names, as `summary` shows them. That of a group, such as "stage1", means its last
                layer.

        Returns:
            A model with an output for each name. It follows this one's training, and training it changes this one.

        Example:
            >>> tipe.zoo.lenet5().with_outputs("conv1", "pool2").output_shape
            [(6, 28, 28), (16, 5, 5)]
        """
        if not layers:
            raise ArgumentError('with_outputs needs the name of a layer, such as "conv1"; summary() lists them')
        names = [editing.output_of_layer(self._graph, layer) for layer in layers]
        return self._with_graph(building.view_of(self._graph, names))

    def with_image_size(self, size: int | Sequence[int]) -> "Model":
        """Make the same network for images of another size, if its layers allow that.

        Args:
            size: The side of a square, or (height, width).

        Returns:
            A new model. This one is unchanged.

        Raises:
            ShapeError: A layer works only at the present size, or it is unclear what one should do at the other.
        """
        height, width = check_pair("size", size)
        old = self.expectations.image_preparation()  # how an image becomes the input, including its size
        new = dataclasses.replace(old, height=height, width=width)
        graph = task_of(self.network).head.resized(self.network, old, new)
        # Drop the detector of unfamiliar images: it was fitted to embeddings that change with the size.
        graph.card = dataclasses.replace(graph.card, familiarity=None)
        return self._with_graph(graph)

    def with_normalization(self, mean: float | Sequence[float], std: float | Sequence[float]) -> "Model":
        """Put `nn.Normalize(mean, std)` in front, as pretrained models often expect.

        Args:
            mean: What is subtracted from pixels that run from 0 to 1: one number, or one for each channel.
            std: What they are then divided by.

        Returns:
            A new model. This one is unchanged.
        """
        return self._with_graph(editing.normalized(self._graph, mean, std, self.network.layout))

    def with_flip_averaging(self) -> "Model":
        """Return a copy to deploy, which averages the logits of each image and its mirror image, at twice the cost."""
        return self._with_graph(editing.flip_averaged(self._graph, self.network.layout))

    def predict(self, *inputs: ArrayLike) -> Any:
        """Run the model in inference mode.

        Args:
            inputs: An array of any number of samples, for each of the model's inputs. uint8 is divided by 255.

        Returns:
            An array with an entry for each sample; or a tuple of them, if the model has several outputs.
        """
        network = self.network
        has_batch_axis = self._graph.batched  # without one, each input is a single sample, and so is each result
        arrays = network.arrays_of(inputs, is_one=not has_batch_axis)  # a batch axis is then added here
        results = network.outputs(self._graph.outputs, len(arrays[0]), lambda rows: network.batch(arrays, rows))
        if not has_batch_axis:
            results = [result[0] for result in results]
        return tuple(results) if len(results) > 1 else results[0]

    def segment(self, image: ArrayLike) -> np.ndarray:
        """Predict the mask of one image of any size, which is run as overlapping tiles.

        Args:
            image: An array of shape (channels, height, width).

        Returns:
            The class number of each pixel, as uint8 of shape (height, width).
        """
        pixels = as_images(image)
        if pixels.ndim != 3 or not pixels.size:
            raise ShapeError(f"expected one image of (channels, height, width), found {pixels.shape}")
        SEGMENT.bind(self.network)  # which refuses a network without an output for each pixel
        return tiling.mask_of(self.network, pixels)

    def features(self, images: ArrayLike | Dataset) -> np.ndarray:
        """Compute each image's embedding: the input of the head, which is the model's last learned layer.

        Args:
            images: An array of images, or a `Dataset`.

        Returns:
            An array with a row for each image.
        """
        return insight.embeddings(self.network, Images.of(self.network, images))

    def explain(self, images: ArrayLike | Dataset, classes: Any = None) -> np.ndarray:
        """Compute Grad-CAM maps, which show the regions of each image that raise a class's score.

        Args:
            images: An array of images, or a `Dataset`.
            classes: The class to explain, by its number or its name; or one for each image. By default, the predicted.

        Returns:
            A map from 0 to 1 for each image, as large as the last feature map: usually 7x7 for a 224x224 image.
        """
        predictor = predictor_of(self.network)  # which knows what the outputs mean in the model's task
        inputs = Images.of(self.network, images)
        if classes is None:
            classes = predictor.outputs_to_explain(self.network.first_output(len(inputs), inputs.read))
        if not isinstance(classes, list | tuple | np.ndarray):
            classes = [classes] * len(inputs)
        names = predictor.names
        numbers = [names.index(check_choice("class", one, names)) if isinstance(one, str) else one for one in classes]
        if len(numbers) != len(inputs):
            raise ArgumentError(f"there are {len(inputs):,} images but {len(numbers):,} classes to explain")
        return insight.grad_cam(self.network.engine, class_numbers(numbers, predictor.size), inputs)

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
        """Predict as `tipe predict` does.

        Args:
            files: An image file, a video, a folder of them, a data file, a PIL image, an image file's bytes, an open
                file, or an array of one image or several; or a list of these.
            top: How many of the likeliest classes each record lists.
            digit: Whether to make each image light on black and centred, as MNIST's are. By default, the model decides.
            save_inputs: A folder to write each image to, as the model saw it.
            explain: A folder to write each image to, with its Grad-CAM map drawn over it.
            out: The folder for predicted masks or images (by default `predicted`), or for predicted boxes as label
                files. The images with masks or boxes drawn on them go there too.
            threshold: The probability that a label or a box needs, in place of the model's own thresholds. Below it, a
                classifier says "unsure".

        Returns:
            A dict for each image, as `tipe predict --json` prints it.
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
        """Predict as `predict_files` does, in memory that does not grow with the number of images.

        Args:
            files: An image file, a video, a folder of them, a data file, a PIL image, an image file's bytes, an open
                file, or an array of one image or several; or a list of these.
            top: How many of the likeliest classes each record lists.
            digit: Whether to make each image light on black and centred, as MNIST's are. By default, the model decides.
            save_inputs: A folder to write each image to, as the model saw it.
            explain: A folder to write each image to, with its Grad-CAM map drawn over it.
            out: The folder for predicted images, masks or boxes, and for the images with those drawn on them.
            threshold: The probability that a label or a box needs. Below it, a classifier says "unsure".

        Returns:
            An iterator over a dict for each image, as `tipe predict --json` prints it.
        """
        options = PredictOptions(
            top=check_int("top", top),
            digit=check_type("digit", digit, bool | None, "True, False or None"),
            save_inputs=None if save_inputs is None else as_path(save_inputs),
            explain=None if explain is None else as_path(explain),
            out=None if out is None else as_path(out),
            threshold=None if threshold is None else check_float("threshold", threshold, 0, 1, "[]"),
        )
        if options.save_inputs and options.explain and options.save_inputs.resolve() == options.explain.resolve():
            raise ArgumentError("the inputs and the explanations have the same names, so they need different folders")
        task = task_of(self.network)
        return task.presenter.predict(task.bind(self.network), files, options)

    def evaluate(
        self, data: Any, *, loss: LossArgument = None, loss_weights: Sequence[float] | None = None
    ) -> Evaluation:
        """Measure the model on labelled data, whose classes are matched to the model's by name.

        Args:
            data: A `Dataset`; (images, labels), where each may be a list of arrays for several inputs or outputs; or
                anything else that `Trainer.fit` takes.
            loss: The loss to report, or a list with one for each output. The default is that of the task.
            loss_weights: What each output's loss is multiplied by, in their sum.

        Returns:
            The task's metrics, the loss, and each sample's prediction. With labels for several outputs, `result[0]`
            has those of the first, and so on.

        Example:
            >>> images, labels = np.zeros((4, 1, 28, 28), np.uint8), [0, 1, 2, 3]
            >>> tipe.zoo.lenet5().evaluate((images, labels)).predictions.shape
            (4,)
        """
        if not outputs.is_one_to_one(self.network, data, loss) or loss_weights is not None:
            batches = batches_of(data, outputs.unpacker_for(self.network), "the data to evaluate")
            return outputs.evaluate(self.network, batches, loss, loss_weights)
        feed = feed_for(self.network, data, loss)  # the data in the form that the network and the loss take
        return feed.evaluation(feed.measure(range(len(feed))))


def model_from_bytes(content: bytes, seed: int) -> Model:
    """Return the model in the bytes of a .tipe file. Pickles name this function, so it must keep its name and place."""
    return Model.of(checkpoint.from_bytes(content), seed)


def feed_for(network: Network, data: object, loss: LossArgument = None) -> Feed:
    """Return the feed that evaluates a network on a user's data, with `loss` or else the task's default loss.

    A feed holds a data set in the form that the network takes. `data` is a `Dataset`, or (images, labels).
    """
    dataset = as_dataset(data, "the data to evaluate")
    chosen_loss = None if loss is None else as_loss(loss, network.output_shape)
    return task_for(dataset, network, chosen_loss).feed(network, dataset, chosen_loss)
