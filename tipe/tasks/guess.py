"""Guesses the task of a network that states none. `tipe.data.labels.guess` does the same for labels."""

import math

import numpy as np

from tipe.data.dataset import Dataset
from tipe.data.labels.guess import TOLD_BY_LABELS, are_images, task_of_values
from tipe.data.labels.masks.dataset import IGNORED
from tipe.errors import check_choice
from tipe.graph.ends import has_per_pixel_output, rescaling_nodes
from tipe.network import Network
from tipe.ops.loss import LOSSES, Loss
from tipe.tasks.classify import CLASSIFY
from tipe.tasks.detect import DETECT
from tipe.tasks.multilabel import MULTILABEL
from tipe.tasks.predictor import Predictor
from tipe.tasks.regress import REGRESS
from tipe.tasks.restore import RESTORE
from tipe.tasks.segment import SEGMENT
from tipe.tasks.task import TASKS, Task


def task_named(name: object) -> Task:
    """Return the task of that name, or refuse an unknown one."""
    return TASKS[check_choice("task", name, TASKS)]


def task_of(network: Network) -> Task:
    """Return the task that a network states, or else the one that its last layers suggest."""
    graph = network.graph
    if graph.task:
        return TASKS[graph.task]
    ends_in_boxes = graph.raw_outputs != graph.outputs  # the raw outputs are a detector's maps before decoding
    if ends_in_boxes:
        return DETECT
    # Only a regression rescales its outputs to the user's units, and a classifier needs two outputs or more.
    if rescaling_nodes(graph) or network.output_size == 1:
        return task_of_non_classifier(network)
    if has_per_pixel_output(graph, network.shapes):
        channels = network.output_shape[0]
        may_restore_images = channels == network.input_shape[0]  # as a denoiser or an autoencoder does
        # A mask has a byte for each pixel. IGNORED, 255, marks an unlabelled pixel, so it also limits the classes.
        if 1 < channels <= IGNORED and not may_restore_images:
            return SEGMENT
    return CLASSIFY


def predictor_of(network: Network) -> Predictor:
    """Return the network as a predictor for the task that it states or suggests.

    A predictor pairs a network with the meaning of its output, and so can turn outputs into predictions.
    """
    return task_of(network).bind(network)


def task_of_non_classifier(network: Network) -> Task:
    """Guess the task of a network that is no classifier: multi-label if it ends in a sigmoid, or else regression."""
    return MULTILABEL if network.ending.op == "Sigmoid" else REGRESS


def task_of_loss(loss: Loss | None) -> Task | None:
    """Return the task whose default loss this is, if there is one."""
    # A task lists the names of its losses, the default first.
    return next((task for task in TASKS.values() if type(loss) is LOSSES[task.objective.losses[0]]), None)


def task_of_targets(network: Network, loss: Loss) -> Task:
    """Return the task that says how labels become a loss's targets: the loss's own task, or else the network's.

    Only a loss of masks or boxes decides. Classification, multi-label and regression, the tasks in TOLD_BY_LABELS,
    share their losses, so a loss cannot tell these three apart.
    """
    task = task_of_loss(loss)
    return task if task and task.name not in TOLD_BY_LABELS else task_of(network)


def task_for(data: Dataset, network: Network, loss: Loss | None) -> Task:
    """Return the task in which to train or evaluate a network on a data set, with a loss that the user may have chosen.

    The task that the data states comes first. Then the shapes of the labels and the output decide, then the network's
    own task, then the loss, and last the labels' values.
    """
    outputs = network.output_size
    stated = task_named(data.task) if data.task else None
    if stated and stated is not CLASSIFY:
        return stated
    if not stated and restores_images(network, data.labels, data.shape, loss):
        return RESTORE
    has_one_label_each = math.prod(data.labels.shape[1:]) == 1
    # Class labels need two outputs or more. With one output, they are taken as binary labels or as numbers.
    if outputs > 1 and (stated or has_one_label_each):
        return CLASSIFY

    network_task = task_of(network)
    loss_task = task_of_loss(loss)
    plane = data.shape[1:]  # the images' height and width
    are_masks = data.labels.shape[1:] == plane and (loss is None or loss_task is SEGMENT)
    # A segmentation network with a flat output looks like a classifier, but has more outputs than there are pixels.
    has_outputs_for_each_pixel = network_task is CLASSIFY and outputs > math.prod(plane) > 1
    if are_masks and (network_task is SEGMENT or has_outputs_for_each_pixel):
        return SEGMENT
    # `task_of` guesses one of these two when nothing marks a network out, so the loss or the labels overrule them.
    is_undecided = network_task is CLASSIFY or network_task is SEGMENT
    if loss_task and (is_undecided or outputs == 1):
        return loss_task
    return TASKS[task_of_values(data.labels)] if is_undecided else network_task


def restores_images(network: Network, labels: np.ndarray, input_shape: tuple[int, ...], loss: Loss | None) -> bool:
    """Return whether a network is to give images: it says so, or it states no other task and the labels are images.

    A flat output counts as an image if it has a value for each of the input's, as an autoencoder's has.
    """
    if network.graph.task not in (None, REGRESS.name):
        return network.graph.task == RESTORE.name
    if task_of_loss(loss) in (SEGMENT, CLASSIFY) or math.prod(labels.shape[1:]) != network.output_size:
        return False
    is_flat_image = network.output_shape == (math.prod(input_shape),) and len(input_shape) > 1
    return are_images(labels, input_shape if is_flat_image else network.output_shape)


def task_of_output(tail: Network, labels: np.ndarray, loss: Loss | None) -> Task:
    """Return the task of one of a network's outputs, from its labels and any loss. `tail` gives just that output."""
    shape = tail.output_shape
    are_masks = len(shape) == 3 and shape[0] > 1 and labels.shape[1:] == shape[1:] and labels.dtype.kind in "biu"
    if are_masks and task_of_loss(loss) in (None, SEGMENT):
        return SEGMENT
    no_logits = np.broadcast_to(np.float32(0), (len(labels), *tail.input_shape))
    return task_for(Dataset(no_logits, labels), tail, loss)
