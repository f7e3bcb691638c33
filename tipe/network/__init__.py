"""The `Network` inside every `Model`: a graph, with the two executors that can run it.

The *engine* trains and predicts. It puts one sample in each SIMD lane, so it works on whole bundles of samples.
The *runtime*, which a `Session` drives, only predicts. It takes one sample at a time, and has the int8 kernels.
A *preparation* says how an image becomes the network's input: its size, its channels, its layout and so on.

The other modules of this package edit and examine a network.
"""

import math
from dataclasses import replace

import numpy as np

from tipe.data.arrays import as_images
from tipe.data.dataset import Dataset, Rows
from tipe.engine import Engine, PlanCache, machine
from tipe.engine.plan import Job
from tipe.errors import ShapeError
from tipe.graph import Graph, Shape, detection_maps
from tipe.graph.card import ModelCard
from tipe.graph.ends import Ending, ending_of, only_input
from tipe.graph.preparation import Preparation
from tipe.graph.trained_on import NO_IMAGES, TrainedOn
from tipe.network import layout
from tipe.network.building import Blueprint
from tipe.runtime.session import Reader, Session
from tipe.support.chunks import ceil_div

# The engine runs a bundle of samples in about the time that the runtime takes for this share of them.
BREAK_EVEN_SHARE = 0.85  # measured: 0.78 to 0.98, from mnist_cnn to ResNet-18
# A network is narrow if all its activations are smaller than this, as in lenet5.
NARROW_ACTIVATION_SIZE = 2**13
NARROW_BREAK_EVEN_SHARE = 0.6  # in a narrow network, the runtime's lanes are half idle too


class Network:
    """A graph with its weights, and the engine and the runtime session that run it.

    Attributes:
        seed: The seed from which the initial weights were drawn.
        blueprint: The user's code that the graph was built from, if it is at hand.
        graph: The layers and the weights.
        engine: The executor for training and for large batches.
        session: The executor for a few samples, and for int8.
        shapes: The shape of every tensor by its name, without the batch axis.
        input_shape: The shape of one sample of the first input.
        output_shape: The shape of one sample of the first output.
        output_size: The number of elements in `output_shape`.
    """

    def __init__(
        self, graph: Graph, seed: int = 0, blueprint: Blueprint | None = None, cache: PlanCache | None = None
    ) -> None:
        """Set up the executors for `graph`. `seed` records which seed its initial weights were drawn from.

        `cache` is that of a network with the same weights, whose memory and gradients this one is to use.
        """
        self.seed = seed
        self.blueprint = blueprint
        self._set_engine(Engine(graph, cache))

    def _set_engine(self, engine: Engine) -> None:
        """Adopt an engine, the executor that trains, and set every attribute that follows from its graph.

        The session is the other executor, which only predicts. Shapes leave out the batch axis.
        """
        self.engine = engine
        self.session = Session(engine)
        self.graph = engine.graph
        self.shapes = engine.shapes
        self.input_shape: Shape = next(iter(self.graph.inputs.values()))
        self.output_shape = self.shapes[self.graph.outputs[0]]
        self.output_size = math.prod(self.output_shape)

    def extend(self, graph: Graph) -> None:
        """Switch in place to `graph`, which must have the same weights and differ only in its last layers.

        The weights stay where they are, so any views of them that a user holds stay valid.
        """
        self._set_engine(Engine(graph.sharing_weights_with(self.graph)))

    @property
    def ending(self) -> Ending:
        """Return (op, logits): the final "Softmax", "LogSoftmax" or "Sigmoid", and the name of its input tensor.

        If the graph ends in none of these, `op` is None and `logits` names the first output.
        """
        return ending_of(self.graph, self.shapes)

    @property
    def preparation(self) -> Preparation | None:
        """Return the preparation that the graph stores, or else one that is guessed from its input's shape.

        A preparation says how an image is resized and laid out to become the input. It is None if the input does not
        look like an image.
        """
        return self.graph.preparation or layout.guessed_preparation(self.graph, self.output_size)

    @property
    def layout(self) -> str:
        """Return the order of the input's axes, "NCHW" or "NHWC". It is "NCHW" if the input is not an image."""
        preparation = self.preparation
        return preparation.layout if preparation else "NCHW"

    @property
    def trained_on(self) -> TrainedOn:
        """Return the checksums of the images that the network was trained on. There may be none."""
        return self.graph.card.trained_on or NO_IMAGES

    def note_training_data(self, data: Dataset) -> None:
        """Note in the model card that the network trains on `data`, and how its labels were read."""
        self.graph.card = card_after_training(self.graph.card, data)

    def drop_calibration(self) -> None:
        """Drop what was fitted to the finished weights: the calibration, and the detector of unfamiliar images.

        The calibration is the temperature and the decision thresholds. Neither it nor the out-of-distribution detector
        is valid once the weights change.
        """
        self.graph.card = self.graph.card.without_fit()

    def has_seen(self, data: Dataset) -> np.ndarray:
        """Return a bool for each image of `data`: True if the network is known to have been trained on it.

        Images are compared by their checksums, `data.hashes`. A published set such as MNIST has none.
        """
        if data.hashes is None:
            return np.zeros(len(data), bool)
        return self.trained_on.lists(data.hashes)

    def may_have_seen(self, data: Dataset) -> np.ndarray:
        """Return a bool for each image of `data`: True if the network was or may have been trained on it.

        Unlike `has_seen`, this is also True where the stored list of training images is too incomplete to decide.
        Images are compared by their checksums, `data.hashes`. A published set such as MNIST has none.
        """
        if data.hashes is None:
            return np.zeros(len(data), bool)
        return self.trained_on.may_include(data.hashes)

    def was_trained_on_set(self, data: Dataset) -> bool:
        """Return True if the network was trained on `data`, even if some images have been added or removed since.

        As a heuristic, the two sets must share at least a quarter of the smaller one's images.
        Images are compared by their checksums, `data.hashes`. A published set such as MNIST has none.
        """
        return data.hashes is not None and self.trained_on.recognises(data.hashes)

    def suits_runtime(self, count: int) -> bool:
        """Return True if the runtime should predict `count` samples, and False if the engine should.

        These are the two executors. The engine puts one sample in each SIMD lane, and the runtime takes one at a time.
        The runtime is chosen when so few samples would leave too many of the engine's SIMD lanes idle.
        It is also chosen for a quantised graph, since it has the integer kernels.
        """
        if self.session.lacks_ops or count < 1:  # an earlier run found an op that the runtime has no kernel for
            return False
        if count == 1 or self.graph.is_quantized:
            return True
        lanes = machine.kernels().lanes
        # `largest` is the number of values in one sample's largest activation. If that is small, the runtime cannot
        # fill its SIMD vectors either, so it wins less often.
        is_narrow = self.engine.largest < NARROW_ACTIVATION_SIZE
        break_even_share = NARROW_BREAK_EVEN_SHARE if is_narrow else BREAK_EVEN_SHARE
        # The engine takes as long for a partly filled vector of `lanes` samples as for a full one. In that time, the
        # runtime predicts about `break_even_share * lanes` samples.
        return count < break_even_share * ceil_div(count, lanes) * lanes

    def outputs(self, names: tuple[str, ...], count: int, read: Reader) -> list[np.ndarray]:
        """Run the network on `count` samples, with whichever executor is faster, and return the named tensors.

        Args:
            names: The tensors to compute: outputs, or activations inside the network.
            count: The number of samples.
            read: A function from a slice of the samples to a batch for each input.

        Returns:
            An array for each name, with the samples along its first axis.
        """
        # There are two executors. The runtime, which `session` drives, predicts one sample at a time, and it alone can
        # decode a detector's boxes. The engine runs batches.
        has_boxes = any(detection_maps(self.graph.nodes, name) for name in names)
        if has_boxes and not count:
            return [np.empty((0, *self.shapes[name]), np.float32) for name in names]
        if has_boxes or self.suits_runtime(count):
            results = self.session.run(names, count, read)
            if results:  # None if the runtime lacks one of the ops, and then the engine takes over
                return results
        read(slice(0))  # reading checks the shapes, even if there are no samples
        results = [np.empty((count, *self.shapes[name]), np.float32) for name in names]
        # `sweep` runs one batch at a time, and yields its rows and the plan that holds its outputs.
        for rows, plan in self.engine.sweep(Job(names), range(count), read):
            for result, output in zip(results, plan.outputs, strict=True):
                result[rows] = output
        return results

    def first_output(self, count: int, read: Reader) -> np.ndarray:
        """Run the network on `count` samples from `read`, and return its first output as (count, output_size).

        `read` is a function from a slice of the samples to a batch for each input.
        """
        return self.outputs(self.graph.outputs[:1], count, read)[0].reshape(count, self.output_size)

    def arrays_of(self, inputs: tuple[object, ...], is_one: bool = False) -> list[np.ndarray]:
        """Check a caller's arguments, and return an array of images for each of the graph's inputs.

        Args:
            inputs: An argument for each input, or a single list that holds them all.
            is_one: Whether each argument is a single sample, to which a batch axis must be added.
        """
        names = list(self.graph.inputs)
        if len(names) > 1 and len(inputs) == 1 and isinstance(inputs[0], tuple | list):
            inputs = tuple(inputs[0])
        if len(inputs) != len(names):
            raise ShapeError(f"the model takes an array for each of its inputs {names}, but got {len(inputs)}")
        arrays = [as_images([x] if is_one else x) for x in inputs]
        sample_counts = [len(array) for array in arrays]
        if len(set(sample_counts)) > 1:
            raise ShapeError(f"the inputs hold different numbers of samples: {sample_counts}")
        return arrays

    def batch(self, arrays: list[np.ndarray], rows: slice) -> list[np.ndarray]:
        """Return the `rows` of each input's array, from `arrays_of`, in the shape and type that the kernels take."""
        pairs = zip(self.graph.inputs, arrays, strict=True)
        return [layout.as_input_batch(self.graph, name, array, rows) for name, array in pairs]


def card_after_training(card: ModelCard, data: Dataset) -> ModelCard:
    """Return a model's card, the metadata that is saved with it, for when the model has trained on `data`.

    The images' checksums, `data.hashes`, let a later evaluation recognise training images, and `data.reading` lets it
    read other labels in the same way. Any cross-validated metrics are dropped, since they describe the earlier weights.
    """
    card = replace(card, reading=data.reading, cross_validated=None)
    if data.hashes is None:
        return card
    return replace(card, trained_on=(card.trained_on or NO_IMAGES).with_more(data.hashes))


class Images:
    """A view of a data set that gives batches of its images in the layout of a network's only input.

    Raises:
        ShapeError: If the network has several inputs, or the images do not fit its input.
    """

    def __init__(self, network: Network, data: Dataset) -> None:
        """Make a view of `data` for the `network`'s only input, and raise a ShapeError if its images do not fit."""
        self.input_name, _ = only_input(network.graph)
        self.graph = network.graph
        self.data = data
        self.preparation = network.preparation  # the image shape and layout that batches are converted to
        # A flat input does not show the image's height and width, so those are taken from the data.
        takes_flattened_images = len(data.shape) == 3 and network.input_shape == (math.prod(data.shape),)
        if takes_flattened_images and not (self.preparation and self.preparation.shape == data.shape):
            self.preparation = Preparation.of(data.shape)
        self[:1]  # reading one image checks the shape at once

    @classmethod
    def of(cls, network: Network, images: object) -> "Images":
        """Return a view that gives `images` in batches for the network. They are a Dataset, or an array."""
        if isinstance(images, Dataset):
            return cls(network, images)
        images = as_images(images)
        return cls(network, Dataset(images, np.zeros(len(images))))  # a Dataset needs labels, but these are never read

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: Rows) -> np.ndarray:
        """Return the images at `rows` as a batch for the network's input."""
        return layout.as_input_batch(self.graph, self.input_name, self.data.read(rows), preparation=self.preparation)

    def read(self, rows: slice) -> list[np.ndarray]:
        """Return the batch at `rows` in a list of one, as `Network.outputs` expects of its `read` argument."""
        return [self[rows]]
