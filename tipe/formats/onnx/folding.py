"""Works out a node whose inputs are all known.

ONNX's reference evaluator is reliable only for new opsets and simple operators. So a layer goes through its own
converter and kernels, as it would on a live input, and any other node is first brought to a new opset.
"""

import math
from typing import Any

import numpy as np
import onnx

from tipe.formats.onnx.document import Document
from tipe.formats.onnx.translation import CONVERTERS, Flow, Known, PerBatch, Translation, Unsupported, constant
from tipe.graph import Node, check_shape
from tipe.network import Network
from tipe.support import memory

NEVER_FOLDED = ("Bernoulli", "Dropout", "If", "Loop", "Multinomial", "Random", "Scan")
LAYERS = ("Conv", "Pool", "Normalization", "LRN", "Softmax", "Resize", "Upsample")  # parts of their names
ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Neg", "Cast", "CastLike")
TRUSTED_OPSET = 18
LARGEST_PER_BATCH = 2**16  # elements; a larger tensor that depends on the batch is no shape


def fold(document: Document, t: Translation, inputs: list[Any], is_convertible: bool) -> list[Any]:
    node = t.node
    if node.op == "Constant" and node.attributes.keys() & {"value", "sparse_value"}:
        return [document.array(*node.attributes.values())]
    if node.op == "Identity":
        return inputs
    if node.op.startswith(NEVER_FOLDED) or "." in node.op:
        raise Unsupported("it is random, control flow, or outside the standard")
    varying = [x for x in inputs if isinstance(x, PerBatch)]
    if not varying and any(word in node.op for word in LAYERS) and not node.attributes.get("training_mode"):
        if not is_convertible:
            raise Unsupported("it cannot be worked out on constants")
        return [by_kernels(t.opset, node, inputs)]
    if t.batched and varying and (found := for_each_sample(document, t, inputs)):
        return [found]
    trials = []
    for trial in range(len(t.trials) if varying else 1):
        arrays = [x.arrays[trial] if isinstance(x, PerBatch) else x and x.array for x in inputs]
        if node.op in ("ConstantOfShape", "Expand", "Tile"):
            count = math.prod(map(int, arrays[-1])) * (arrays[0].size if node.op == "Tile" else 1)
            t.keep_apart(not varying or count <= LARGEST_PER_BATCH)
            memory.require(8 * count, f"the constant that node {node.name!r} makes")
        trials.append(by_reference(document, node, arrays))
    return [PerBatch(arrays) if varying else arrays[0] for arrays in zip(*trials, strict=True)]


def for_each_sample(document: Document, t: Translation, inputs: list[Any]) -> PerBatch | None:
    """A tensor that is repeated for each sample, such as zeros in the input's shape, is worked out for one."""
    node, last = t.node, inputs[-1]
    if node.op == "ConstantOfShape" or (node.op == "Expand" and isinstance(inputs[0], Known)):
        if node.op == "Expand":
            x = inputs[0]
        else:
            x = Known(node.name, by_reference(document, node, [np.zeros(0, np.int64)])[0], "constant")
        shapes = [np.broadcast_shapes(x.array.shape, shape) for shape in t.sizes(last)]
        if [shape[:1] for shape in shapes] != [(batch,) for batch in t.trials]:
            return None
        check_shape(shape := t.per_sample(shapes), f"the output of node {node.name!r}")
        memory.require(8 * math.prod(shape), f"the constant that node {node.name!r} makes")
        each = Known(x.name, np.broadcast_to(x.array, (1, *shape)), x.role)
    elif node.op in ELEMENTWISE and all(x.each if isinstance(x, PerBatch) else x.array.size == 1 for x in inputs):
        (array,) = by_reference(document, node, [constant(getattr(x, "each", x)) for x in inputs])
        each = Known(node.outputs[0], array, "constant")
    else:
        return None
    return PerBatch(tuple(np.broadcast_to(each.array, (n, *each.array.shape[1:])) for n in t.trials), each)


def by_kernels(opset: int, node: Node, inputs: list[Any]) -> np.ndarray:
    t, x = Translation(opset, batched=False, batch=None), constant(inputs[0])
    t.node = node
    y = CONVERTERS[node.op].function(t, Flow(t.builder.input(".x", x.shape), x.shape), *inputs[1:], **node.attributes)
    network = Network(t.builder.finish([y.name], batched=False))
    (result,) = network.outputs((y.name,), 1, lambda rows: [np.ascontiguousarray(x[None][rows], np.float32)])
    return result[0].astype(x.dtype)


def by_reference(document: Document, node: Node, arrays: list[Any]) -> list[np.ndarray]:
    from onnx import helper, reference, version_converter

    feeds = {name: array for name, array in zip(node.inputs, arrays, strict=True) if name}
    try:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.outputs if name]
        graph = helper.make_graph([document.protos[node.name]], "fold", inputs, outputs)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", document.opset)])
        if document.opset < TRUSTED_OPSET:
            model = version_converter.convert_version(model, TRUSTED_OPSET)
        with np.errstate(all="ignore"):
            results = dict(
                zip([y.name for y in outputs], reference.ReferenceEvaluator(model).run(None, feeds), strict=True)
            )
        return [np.asarray(results.get(name, 0)) for name in node.outputs]
    except Exception as error:  # they raise all kinds
        raise Unsupported(f"it cannot be worked out on constants ({str(error)[:100]})") from None
