"""A graph with the two engines that run it: what lies inside a `Model`. The other modules here edit and examine one."""

import math
from dataclasses import replace

import numpy as np

from tipe.data.arrays import as_images
from tipe.data.dataset import Dataset
from tipe.engine import Engine, machine
from tipe.engine.plan import Job
from tipe.errors import ShapeError
from tipe.graph import Graph, Shape, maps_under
from tipe.graph.ends import Ending, ending_of, only_input
from tipe.graph.preparation import Preparation
from tipe.graph.trained_on import NO_IMAGES, TrainedOn
from tipe.network import layout
from tipe.runtime.session import Reader, Session
from tipe.support.chunks import ceil_div

# The engine does a bundle of samples in about the time that the runtime takes for this share of them.
BREAK_EVEN = 0.85  # measured: 0.78 to 0.98, from mnist_cnn to ResNet-18
# The runtime's lanes are half idle too in a net as narrow as lenet5, whose activations are all under this size.
NARROW, NARROW_BREAK_EVEN = 2**13, 0.6


class Network:
    """`seed` drew its first weights. `input_shape` and `output_shape` are those of its first input and output."""

    def __init__(self, graph: Graph, seed: int = 0) -> None:
        self.seed = seed
        self._hold(Engine(graph))

    def _hold(self, engine: Engine) -> None:
        self.engine, self.session, self.graph, self.shapes = engine, Session(engine), engine.graph, engine.shapes
        self.input_shape: Shape = next(iter(self.graph.inputs.values()))
        self.output_shape = self.shapes[self.graph.outputs[0]]
        self.output_size = math.prod(self.output_shape)

    def extend(self, graph: Graph) -> None:
        """Become `graph`, which has the same weights under other last layers."""
        self._hold(self.engine.extended(graph))

    @property
    def ending(self) -> Ending:
        return ending_of(self.graph, self.shapes)

    @property
    def preparation(self) -> Preparation | None:
        """The one that the graph states, or else the one that its input suggests."""
        return self.graph.preparation or layout.guessed_preparation(self.graph, self.output_size)

    @property
    def layout(self) -> str:
        return record.layout if (record := self.preparation) else "NCHW"

    @property
    def trained_on(self) -> TrainedOn:
        return self.graph.card.trained_on or NO_IMAGES

    def remember(self, data: Dataset) -> None:
        """Note what it is being trained on, and how that was read."""
        card = replace(self.graph.card, reading=data.reading, cross_validated=None)
        self.graph.card = (
            card if data.hashes is None else replace(card, trained_on=self.trained_on.with_more(data.hashes))
        )

    def forget_fit(self) -> None:
        self.graph.card = self.graph.card.without_fit()

    def has_seen(self, data: Dataset) -> np.ndarray:
        """Whether it is known to have been trained on each image."""
        return np.zeros(len(data), bool) if data.hashes is None else self.trained_on.lists(data.hashes)

    def may_have_seen(self, data: Dataset) -> np.ndarray:
        """Like `has_seen`, but also true where its record is too incomplete to tell."""
        return np.zeros(len(data), bool) if data.hashes is None else self.trained_on.may_include(data.hashes)

    def knows(self, data: Dataset) -> bool:
        """Whether this is a set that it was trained on, even after a clean-up, and not one that shares a few images."""
        return data.hashes is not None and self.trained_on.recognises(data.hashes)

    def suits_runtime(self, count: int) -> bool:
        """Whether so many samples would leave too many of the engine's lanes idle. It also has the integer kernels."""
        if count < 2 or self.session.lacks_ops or self.graph.is_quantized:
            return count > 0 and not self.session.lacks_ops
        lanes = machine.kernels().lanes
        share = NARROW_BREAK_EVEN if self.engine.largest < NARROW else BREAK_EVEN
        return count < share * ceil_div(count, lanes) * lanes

    def outputs(self, names: tuple[str, ...], count: int, read: Reader) -> list[np.ndarray]:
        """Those tensors for `count` samples, from whichever engine is faster for so many."""
        has_boxes = any(maps_under(self.graph.nodes, name) for name in names)
        if has_boxes and not count:
            return [np.empty((0, *self.shapes[name]), np.float32) for name in names]
        if (has_boxes or self.suits_runtime(count)) and (results := self.session.run(names, count, read)):
            return results
        read(slice(0))  # which checks the shapes, even of no samples
        results = [np.empty((count, *self.shapes[name]), np.float32) for name in names]
        for rows, plan in self.engine.sweep(Job(names), range(count), read):
            for result, output in zip(results, plan.outputs, strict=True):
                result[rows] = output
        return results

    def first_output(self, count: int, read: Reader) -> np.ndarray:
        """With a flat row for each sample."""
        return self.outputs(self.graph.outputs[:1], count, read)[0].reshape(count, self.output_size)

    def arrays_of(self, inputs: tuple[object, ...], is_one: bool = False) -> list[np.ndarray]:
        """An array of images for each of the graph's inputs, from as many arguments or from one list of them.

        If it `is_one` sample, the batch axis is added.
        """
        names = list(self.graph.inputs)
        if len(names) > 1 and len(inputs) == 1 and isinstance(inputs[0], tuple | list):
            inputs = tuple(inputs[0])
        if len(inputs) != len(names):
            raise ShapeError(f"the model takes an array for each of its inputs {names}, but got {len(inputs)}")
        arrays = [as_images([x] if is_one else x) for x in inputs]
        if len({len(array) for array in arrays}) > 1:
            raise ShapeError(f"the inputs hold different numbers of samples: {[len(array) for array in arrays]}")
        return arrays

    def batch(self, arrays: list[np.ndarray], rows: slice) -> list[np.ndarray]:
        """Those rows of `arrays_of`, as kernels take them."""
        pairs = zip(self.graph.inputs, arrays, strict=True)
        return [layout.fitted(self.graph, name, array, rows) for name, array in pairs]


class Images:
    """A data set's images in the layout of a network's one input. Their shape is checked here, once."""

    def __init__(self, network: Network, data: Dataset) -> None:
        self.name, picture = only_input(network.graph)[0], network.preparation
        is_flattened = len(data.shape) == 3 and network.input_shape == (math.prod(data.shape),)
        if is_flattened and not (picture and picture.shape == data.shape):
            picture = Preparation.of(data.shape)
        self.graph, self.data, self.picture = network.graph, data, picture
        self[:1]

    @classmethod
    def of(cls, network: Network, images: object) -> "Images":
        """From a Dataset, or from an array."""
        if isinstance(images, Dataset):
            return cls(network, images)
        images = as_images(images)
        return cls(network, Dataset(images, np.zeros(len(images))))

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: object) -> np.ndarray:
        return layout.fitted(self.graph, self.name, self.data.read(rows), picture=self.picture)

    def read(self, rows: slice) -> list[np.ndarray]:
        return [self[rows]]
