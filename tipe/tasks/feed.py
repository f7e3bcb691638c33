"""`Feed`: a data set in the form that one network takes, to train on or to be measured on."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from tipe.augment import Augment
from tipe.data.dataset import Dataset, Rows
from tipe.engine.plan import Job
from tipe.evaluation import Evaluation
from tipe.network import Images, Network
from tipe.ops.loss import Loss, Targets
from tipe.tasks.predictor import Predictor

Measures = dict[str, np.ndarray]  # what a feed measures, by name, with an entry for each sample


class Batch(NamedTuple):
    """One MPI rank's share of a batch, which without MPI is all of it.

    Attributes:
        inputs: An array for each of the network's inputs, or for each of `input_names`.
        targets: The arrays that the loss takes.
        mass: What the summed loss of the whole batch is divided by: its size, or the sum of its class weights.
        input_names: The tensors that `inputs` are, if they are cached activations and not images.
        network: The network to run, if it is one of another input size on the same weights.
        is_augmented: Whether the feed has augmented the batch already.
    """

    inputs: list[np.ndarray]
    targets: Targets
    mass: float
    input_names: tuple[str, ...] | None = None
    network: Network | None = None
    is_augmented: bool = False

    @classmethod
    def of(cls, inputs: list[np.ndarray], labels: np.ndarray, share: slice, loss: Loss, output_size: int) -> "Batch":
        """Return the batch for the `inputs` of this rank's `share`, and the `labels` of the whole batch.

        `share` is the slice of the batch that this MPI process computes. `output_size` is the number of outputs for a
        sample. The loss's divisor, its `mass`, comes from the whole batch, so that the ranks' gradients can be added
        up.
        """
        return cls(inputs, loss.targets(labels[share], output_size), loss.mass(labels))


class Frozen(NamedTuple):
    """The frozen start of a network, which need not be run again in each epoch.

    Attributes:
        names: The activations that it gives.
        views: The number of fixed versions of each image that it is to be run on.
        shown: Passes a range of images through, and shows the progress.
    """

    names: tuple[str, ...]
    views: int
    shown: Callable[[range], Iterable[int]]


class Feed:
    """Gives batches to train on, and measures a network on a data set. Its length is the number of samples.

    Attributes:
        batch_size: The default for training.
        input_names: The tensors that a batch's inputs are, if they are cached activations and not images.
        network: The network that its batches run through, if that is one of another input size on the same weights.
    """

    batch_size = 64
    network: Network | None = None
    input_names: tuple[str, ...] | None = None

    def __init__(self, predictor: Predictor, data: Dataset, loss: Loss) -> None:
        """Keep the `predictor`, which is a network with the meaning of its output, the data and the loss."""
        self.predictor = predictor
        self.data = data
        self.loss = loss

    def __len__(self) -> int:
        return len(self.data)

    @property
    def evaluation_fields(self) -> dict[str, Any]:
        """The fields of an `Evaluation` that do not depend on the network's outputs."""
        return {
            "task": self.predictor.task,
            "classes": self.predictor.names,
            "files": self.data.files,
            "groups": self.data.groups,
        }

    def batch(self, rows: np.ndarray, share: slice, epoch: int) -> Batch:
        """Return the inputs and targets for one training step.

        Args:
            rows: The numbers of the samples in the whole batch.
            share: The slice of those that this MPI rank computes. Without MPI, it is all of them.
            epoch: The epoch's number, for a feed whose samples change from one epoch to the next.
        """
        raise NotImplementedError

    def measure(self, rows: range) -> Measures:
        """Run the network on the samples at `rows`, and return arrays by name, such as each sample's loss.

        Each array has an entry for every sample of the data. Those outside `rows` are zero, so that MPI ranks can each
        measure some rows and add their arrays up.
        """
        raise NotImplementedError

    def evaluation(self, measures: Measures) -> Evaluation:
        """Return the evaluation from the per-sample arrays that `measure` gave for all the samples."""
        raise NotImplementedError

    def for_training(self, seed: int, augment: Augment | None) -> "Feed":
        """Return the feed whose samples an epoch is made of, such as patches of the images.

        By default it is this feed. `seed` is for a feed that draws its samples at random, and `augment` for one that
        augments them as it cuts them.
        """
        return self

    def with_stored_features(self, frozen: Frozen) -> "Feed":
        """Return a feed that has run the `frozen` layers once and keeps their outputs, or this one if it cannot."""
        return self

    def for_validation(self) -> "Feed":
        """Return a feed that is quick enough to be measured after every epoch.

        By default it is this feed. A task with large images returns a feed of only some of them.
        """
        return self

    def for_export(self) -> "ImageFeed":
        """Return a feed of samples that one call of an exported network takes.

        They have the network's input size, such as tiles of larger images, and serve to calibrate and test an export.
        """
        raise NotImplementedError


class ImageFeed(Feed):
    """A feed of `images` that are the same in every epoch, with `labels` in the order of the network's outputs."""

    def __init__(self, predictor: Predictor, data: Dataset, loss: Loss) -> None:
        """Prepare the data's images as the network's inputs, and put the labels in the order of its outputs.

        `predictor` is the network with the meaning of its output, whose `shape` and `size` are those for one sample.
        The labels are checked against the loss.
        """
        self.images = Images(predictor.network, data)
        self.labels = loss.checked(predictor.matched_labels(data), predictor.shape)
        # `for_labels` works out what the loss needs from the labels, such as balanced class weights.
        super().__init__(predictor, data, loss.for_labels(self.labels, predictor.size))

    def inputs(self, rows: Rows, epoch: int = 0) -> list[np.ndarray]:
        """Return a list with the images at `rows`, as the network's one input. Only a subclass uses `epoch`."""
        return [self.images[rows]]

    def batch(self, rows: np.ndarray, share: slice, epoch: int) -> Batch:
        """Return the inputs and targets to train on, for this MPI rank's `share` of the samples at `rows`."""
        batch = Batch.of(self.inputs(rows[share], epoch), self.labels[rows], share, self.loss, self.predictor.size)
        # `input_names` is None, unless the inputs are cached activations, which are those of augmented views.
        return batch._replace(input_names=self.input_names, is_augmented=bool(self.input_names))

    def measure(self, rows: range) -> Measures:
        """Run the network on the samples at `rows`, and return their predictions, confidences and losses.

        Each array has an entry for every sample of the data. Those outside `rows` are zero, so that MPI ranks can add
        their arrays up. If `input_names` is set, the inputs are those cached activations, and not images.
        """
        predictor = self.predictor
        network = predictor.network
        # The engine computes in floats. So a quantised network is run first by the integer kernels, in `read`, up to
        # the tensors that the loss takes (`loss_inputs`). The engine then starts from those tensors.
        runs_in_integers = predictor.graph.is_quantized and not self.input_names
        loss_inputs = tuple(self.loss.outputs(predictor.graph, network.shapes).values()) if runs_in_integers else ()

        def read(chunk: slice) -> list[np.ndarray]:
            inputs = self.inputs(chunk)
            if runs_in_integers:
                (images,) = inputs
                inputs = network.outputs(loss_inputs, len(images), lambda rows: [images[rows]])
            return [*inputs, *self.loss.targets(self.labels[chunk], predictor.size).values()]

        empty = predictor.decode(np.zeros((0, predictor.size), np.float32))  # only for its shapes and types
        predictions, confidence = (np.zeros((len(self), *array.shape[1:]), array.dtype) for array in empty)
        losses = np.zeros(len(self), np.float32)
        job = Job(predictor.graph.outputs[:1], self.loss, inputs=loss_inputs or self.input_names)
        for chunk, plan in network.engine.sweep(job, rows, read):  # a batch at a time; `plan` holds its results
            predictions[chunk], confidence[chunk] = predictor.decode(plan.outputs[0].reshape(-1, predictor.size))
            losses[chunk] = plan.losses
        return {"predictions": predictions, "confidence": confidence, "losses": losses}

    def activations(self, name: str) -> np.ndarray:
        """Return the network's tensor of that name, for every sample.

        If `input_names` is set, the forward pass starts from those cached activations, and not from the images. `sweep`
        runs the pass a batch at a time, and yields a plan that holds each batch's outputs.
        """
        job = Job((name,), inputs=self.input_names)
        sweep = self.predictor.network.engine.sweep(job, range(len(self)), self.inputs)
        return np.concatenate([plan.outputs[0].copy() for _, plan in sweep])  # the next batch overwrites the outputs

    def evaluation(self, measures: Measures) -> Evaluation:
        """Return the evaluation from the predictions, confidences and losses that `measure` gave for all samples."""
        fields = self.evaluation_fields
        classes = self.data.classes
        if not self.predictor.graph.classes and classes and len(classes) == self.predictor.size:
            fields["classes"] = classes  # the model has no names for its outputs, so the data's are used
        # The loss's mass is the number of samples or objects, or the sum of their class weights.
        mean_loss = float(measures["losses"].sum(dtype=np.float64)) / self.loss.mass(self.labels)
        return self.predictor.evaluation(self.labels, loss=mean_loss, **fields, **measures)

    def evaluation_of(self, outputs: np.ndarray) -> Evaluation:
        """Return the evaluation of outputs that were computed elsewhere, as by an exported file. It has no loss."""
        predictions, confidence = self.predictor.decode(outputs)
        losses = np.full(len(self), math.nan)
        return self.evaluation({"predictions": predictions, "confidence": confidence, "losses": losses})

    def for_export(self) -> "ImageFeed":
        """Return this feed, as each of its samples is already what one call of an exported network takes."""
        return self
