"""`Head`: the last layers that a task puts on a backbone."""

from collections.abc import Sequence
from typing import NamedTuple

from tipe.data.arrays import match_classes
from tipe.data.dataset import Dataset
from tipe.errors import ShapeError
from tipe.graph import Graph, Node
from tipe.graph.ends import head_of
from tipe.graph.preparation import Preparation
from tipe.network import Network, editing, layout, resizing
from tipe.nn.layer import Block
from tipe.ops import Op
from tipe.ops.loss import Loss
from tipe.tasks.feed import Feed
from tipe.tasks.predictor import Predictor
from tipe.tasks.probe import ProbeTargets


class TrainedLayers(NamedTuple):
    """The names of a fine-tuned network's tensors that need care, because they were trained before.

    Attributes:
        gentle: The parameters that get a low learning rate.
        frozen: The parameters and BatchNorm statistics that do not change.
    """

    gentle: list[str]
    frozen: list[str]


class Head:
    """One dense layer on a backbone's pooled features, with an output for each class or target.

    Attributes:
        probe: The targets by which a ridge regression can stand in for the head. None if it cannot.
        default_backbone: The layers to put the head on, in a run that names no model. None for a model of the zoo.
        last_op: The activation that a new run puts after the head, if the network lacks it.
    """

    probe: ProbeTargets | None = ProbeTargets()
    default_backbone: Sequence[Block] | None = None
    last_op: Op | None = None

    def new_head(self, graph: Graph, count: int, seed: int) -> Graph:
        """Return a copy of a graph with a new head for `count` classes or targets."""
        return editing.replace_head(graph, count, seed)

    def class_layers(self, graph: Graph) -> list[Node]:
        """Return the layers that have weights for each class, which a new head can inherit. By default, none."""
        return []

    def replaced(self, network: Network, classes: int | tuple[str, ...], seed: int) -> Network:
        """Return a copy of a network with a new head, for a number of classes or for their names.

        The head is the last layer, or layers, and `seed` decides its random weights. If the set of names differs from
        the old one, the classes in both keep their weights. With the same set, all the head's weights are new.
        """
        old = network.graph
        names = None if isinstance(classes, int) else classes
        graph = self.new_head(old, classes if isinstance(classes, int) else len(classes), seed)
        graph.classes = names
        if set(names or ()) != set(old.classes or ()):
            # Pair the layers that have weights for each class. The two heads may have different numbers of them.
            for before, after in zip(self.class_layers(old), self.class_layers(graph), strict=False):
                editing.copy_shared_class_weights(old, graph, before, after)
        result = Network(graph, seed)
        result.drop_calibration()  # any temperature or thresholds were fitted to the old head
        return result

    def fits(self, network: Network, count: int, classes: Sequence[str] | None) -> bool:
        """Return whether a trained network's last layer can be kept for data that needs `count` outputs.

        It must have that many outputs, and know the data's class names, `classes`. Those are None, and not compared,
        unless both the data and the network are for a task with classes.
        """
        known = network.graph.classes
        # `match_classes` gives None if the network lacks some of the data's classes.
        are_other_classes = classes and known and match_classes(classes, known) is None
        return network.output_size == count and not are_other_classes

    def with_stride(self, stride: int | None) -> "Head":
        """Return the head whose new layers give an output for every `stride` pixels. Only a head of maps has any."""
        return self

    def resized(self, network: Network, old: Preparation, new: Preparation) -> Graph:
        """Return a copy of a network's graph that takes images by a `new` preparation, of another size."""
        return resizing.resized(network.graph, network.shapes, old, new, network.blueprint)

    def sample_inputs(self, train: Dataset, preparation: Preparation | None) -> Dataset:
        """Return training images of the shape that the network is to take, to set its input size and normalisation.

        By default they are `train` itself. A task that trains on patches, such as segmentation, cuts them to the size
        in `preparation`, which says how an image becomes the input.
        """
        return train

    def adopt(self, predictor: Predictor, data: Dataset) -> None:
        """Give a network the preparation and the classes of the data that it is about to be trained on.

        The network is in `predictor`, and is changed in place. The preparation is how an image becomes the input. The
        network keeps its class names if they include all of the data's. Otherwise it takes the data's names, or is left
        without any if their number is not that of its classes, `predictor.count`.
        """
        graph = predictor.graph
        graph.preparation = self.preparation_after(predictor, data)
        if data.classes and not set(data.classes) <= set(graph.classes or ()):
            graph.classes = data.classes if len(data.classes) == predictor.count else None

    def preparation_after(self, predictor: Predictor, data: Dataset) -> Preparation | None:
        """Return the preparation that a network is to have, once it has been trained on the data.

        A preparation is how an image becomes the input. The network takes the data's if both give images of the same
        shape, so that prediction treats images as training did. Otherwise it keeps its present one.
        """
        return layout.preparation_for(predictor.graph, predictor.network.preparation, data)

    def completed(self, feed: Feed) -> tuple[Graph, Loss]:
        """Return the graph to train in a new run, with any last layers that the task needs, and the loss for it.

        `feed` holds the network (in its `predictor`), the training data and the loss. By default the loss is unchanged,
        and the task's final activation `last_op`, such as a sigmoid, is added if the network does not end in it.
        """
        graph = feed.predictor.graph
        ending = feed.predictor.ending.op
        if self.last_op and ending not in (None, self.last_op.kind):
            raise ShapeError(
                f"the model ends in a {ending}, but the task {feed.predictor.task} needs a {self.last_op.kind} there; "
                "leave that layer out, or give the loss that you mean"
            )
        if self.last_op and not ending:
            graph = editing.with_ending(graph, self.last_op)
        return graph, feed.loss

    def trained_layers(self, old: Network, new: Network, freeze: Sequence[str] | bool | None) -> TrainedLayers | None:
        """Return which pretrained tensors get a low learning rate and which stay fixed, if the task decides that.

        By default it does not, and the result is None.

        Args:
            old: The network that the run starts from.
            new: The network to train, which was made from `old`.
            freeze: The value of `--freeze`: names of layers, or True for all but the head.
        """
        return None


class ClassHead(Head):
    """A dense head whose outputs are classes, so that it can keep those that it knows when others are added."""

    def class_layers(self, graph: Graph) -> list[Node]:
        """Return the layers that have weights for each class: here only the last dense layer or convolution."""
        return head_of(graph)[:1]  # `head_of` lists that layer, and then the nodes after it
