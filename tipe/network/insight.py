"""What a model sees: its embeddings, and where in an image its answer comes from."""

import math

import numpy as np

from tipe.engine import Engine
from tipe.engine.plan import Job
from tipe.errors import ShapeError
from tipe.graph import needed_for
from tipe.graph.ends import ending_of, head_of
from tipe.network import Images, Network
from tipe.nn.formula import Formula, as_loss
from tipe.ops.loss import dense_targets


class LogitFormula(Formula):
    """One that is taken beneath any softmax or sigmoid."""

    under = ("Softmax", "LogSoftmax", "Sigmoid")


def embeddings(network: Network, images: Images) -> np.ndarray:
    """What the head takes, with a row for each sample."""
    return flat(network.outputs(head_of(network.graph)[0].inputs[:1], len(images), images.read)[0])


def flat(features: np.ndarray) -> np.ndarray:
    """A convolutional head takes a picture, over which it will average."""
    return features.mean(axis=(2, 3)) if features.ndim == 4 else features.reshape(-1, math.prod(features.shape[1:]))


def last_feature_map(engine: Engine) -> str:
    """The last activation on the way to the output that has channels over more than one pixel."""
    graph, pictures = engine.graph, set[str]()
    nodes = needed_for(graph.nodes, [ending_of(graph, engine.shapes).logits])
    for node in nodes[:-1]:
        shape = engine.shapes[node.outputs[0]]
        follows = node.op == "Conv" or (
            node.op not in ("Transpose", "Reshape") and not pictures.isdisjoint(node.inputs)
        )
        if follows and len(shape) == 3 and math.prod(shape[1:]) > 1:
            pictures.add(node.outputs[0])
    if not pictures:
        raise ShapeError("Grad-CAM needs a convolution that keeps a picture's layout, and the model has none")
    return next(node.outputs[0] for node in reversed(nodes) if node.outputs[0] in pictures)


def grad_cam(engine: Engine, classes: np.ndarray, images: Images) -> np.ndarray:
    """For each sample: the last picture's channels, weighted by their mean pull on its class's logit, from 0 to 1."""
    logits, layer = ending_of(engine.graph, engine.shapes).logits, last_feature_map(engine)
    size, score = math.prod(engine.shapes[logits]), as_loss(lambda y, chosen: (y * chosen).sum(), engine.shapes[logits])
    job = Job((layer,), LogitFormula(**vars(score)), watched=True)
    maps = np.empty((len(classes), *engine.shapes[layer][1:]), np.float32)

    def read(rows: slice) -> list[np.ndarray]:
        return [images[rows], dense_targets(classes[rows], size)]

    for rows, plan in engine.sweep(job, range(len(classes)), read):
        activations, slopes = plan.outputs
        maps[rows] = np.einsum("nchw,nc->nhw", activations, slopes.mean(axis=(2, 3))).clip(0)
    return maps / maps.max(axis=(1, 2), keepdims=True, initial=np.finfo(np.float32).tiny)
