"""Shows what a model sees: its embeddings, and Grad-CAM heat maps of where in an image a prediction comes from."""

import math

import numpy as np

from tipe.engine import Engine
from tipe.engine.plan import Job
from tipe.errors import ShapeError
from tipe.graph import nodes_needed_for
from tipe.graph.ends import ending_of, head_of
from tipe.network import Images, Network
from tipe.nn.formula import Formula, as_loss
from tipe.ops.loss import dense_targets


class LogitFormula(Formula):
    """A loss formula that is applied to the logits, skipping any final softmax, log-softmax or sigmoid."""

    under = ("Softmax", "LogSoftmax", "Sigmoid")


def embeddings(network: Network, images: Images) -> np.ndarray:
    """Return the features that enter the network's head, with shape (images, features).

    The head is the last dense layer or convolution. Feature maps are averaged over their pixels.
    """
    head = head_of(network.graph)[0]
    (features,) = network.outputs(head.inputs[:1], len(images), images.read)  # a layer's first input is its data
    return as_feature_vectors(features)


def as_feature_vectors(features: np.ndarray) -> np.ndarray:
    """Return a batch of features as one vector for each sample.

    NCHW feature maps are averaged over their pixels, as a convolutional head would do. Other shapes are flattened.
    """
    if features.ndim == 4:
        return features.mean(axis=(2, 3))
    return features.reshape(-1, math.prod(features.shape[1:]))


def last_feature_map(engine: Engine) -> str:
    """Return the name of the last CHW activation before the logits that has more than one pixel.

    An activation counts if a convolution makes it, or if it is computed from one that counts without a Transpose or
    a Reshape, after which its axes could mean anything.

    Raises:
        ShapeError: If there is no such activation.
    """
    logits = ending_of(engine.graph, engine.shapes).logits
    nodes = nodes_needed_for(engine.graph.nodes, [logits])
    feature_maps: set[str] = set()
    for node in nodes[:-1]:  # the last node makes the logits themselves
        shape = engine.shapes[node.outputs[0]]
        keeps_layout = node.op not in ("Transpose", "Reshape") and not feature_maps.isdisjoint(node.inputs)
        if (node.op == "Conv" or keeps_layout) and len(shape) == 3 and math.prod(shape[1:]) > 1:
            feature_maps.add(node.outputs[0])
    if not feature_maps:
        raise ShapeError("Grad-CAM needs a convolution that keeps an image's layout, and the model has none")
    return next(node.outputs[0] for node in reversed(nodes) if node.outputs[0] in feature_maps)


def grad_cam(engine: Engine, classes: np.ndarray, images: Images) -> np.ndarray:
    """Return a Grad-CAM heat map for each image, which shows the regions that raise one class's logit.

    Each channel of the last feature map is weighted by the mean gradient of the logit with respect to that channel.
    The channels are then summed, and negative values are set to 0.

    Args:
        engine: The engine of the network to explain.
        classes: The number of the class to explain in each image.
        images: The images.

    Returns:
        An array of (images, height, width) at the feature map's size. Each map is scaled to lie from 0 to 1.
    """
    logits_shape = engine.shapes[ending_of(engine.graph, engine.shapes).logits]
    feature_map = last_feature_map(engine)
    class_count = math.prod(logits_shape)
    # The engine differentiates only losses, so the chosen class's logit is wrapped as a loss. `LogitFormula` makes that
    # loss skip any final softmax. With `watched`, the job outputs the feature map and then the loss's gradient for it.
    chosen_logit = as_loss(lambda logits, one_hot: (logits * one_hot).sum(), logits_shape)
    job = Job((feature_map,), LogitFormula(**vars(chosen_logit)), watched=True)
    heat_maps = np.empty((len(classes), *engine.shapes[feature_map][1:]), np.float32)

    def read(rows: slice) -> list[np.ndarray]:
        """Return a batch of images, and their classes as one-hot targets."""
        return [images[rows], dense_targets(classes[rows], class_count)]

    for rows, plan in engine.sweep(job, range(len(classes)), read):
        activations, gradients = plan.outputs
        channel_weights = gradients.mean(axis=(2, 3))
        heat_maps[rows] = np.einsum("nchw,nc->nhw", activations, channel_weights).clip(0)
    return heat_maps / heat_maps.max(axis=(1, 2), keepdims=True, initial=np.finfo(np.float32).tiny)
