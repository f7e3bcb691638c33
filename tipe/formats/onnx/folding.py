"""Constant folding: evaluates at import an ONNX node whose inputs do not depend on the model's input values.

ONNX's reference evaluator is reliable only for new opsets and simple operators. So a layer goes through its own
converter and tipe's kernels, as it would on an activation, and any other node is first converted to a new opset.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx

from tipe.formats.onnx.document import Document
from tipe.formats.onnx.translation import (
    CONVERTERS,
    BatchDependent,
    Computed,
    Constant,
    Translation,
    Unsupported,
    constant_array,
)
from tipe.graph import Node, check_shape
from tipe.network import Network
from tipe.support import memory

NEVER_FOLDED_PREFIXES = ("Bernoulli", "Dropout", "If", "Loop", "Multinomial", "Random", "Scan")
# An operator whose name contains one of these is a layer, which tipe's kernels evaluate.
LAYER_WORDS = ("Conv", "Pool", "Normalization", "LRN", "Softmax", "Resize", "Upsample")
ELEMENTWISE_OPS = ("Add", "Sub", "Mul", "Div", "Neg", "Cast", "CastLike")
TRUSTED_OPSET = 18
LARGEST_BATCH_DEPENDENT = 2**16  # elements; a larger tensor that depends on the batch size is not a shape
MOST_BYTES_PER_ELEMENT = 8

FoldedInput = Constant | BatchDependent | None  # None is an optional input that was left out


def fold(
    document: Document, translation: Translation, inputs: Sequence[FoldedInput], is_convertible: bool
) -> Sequence[np.ndarray | FoldedInput]:
    """Evaluate the current node, `translation.node`, none of whose inputs is an activation, and return its outputs.

    Args:
        document: The file that holds the node.
        translation: The import in progress.
        inputs: The node's inputs. If one depends on the batch size, as a shape does, the node is evaluated at each of
            a few trial batch sizes, and its outputs hold an array for each.
        is_convertible: Whether a converter accepts the node. A layer, such as a convolution, needs one.

    Raises:
        Unsupported: If the node cannot be evaluated.
    """
    node = translation.node
    if node.op == "Constant" and node.attributes.keys() & {"value", "sparse_value"}:
        return [document.array(*node.attributes.values())]
    if node.op == "Identity":
        return inputs
    if node.op.startswith(NEVER_FOLDED_PREFIXES) or "." in node.op:
        raise Unsupported("it is random, control flow, or outside the standard")

    if not any(isinstance(x, BatchDependent) for x in inputs):
        # ONNX's reference evaluator is unreliable for layers such as convolutions, so tipe's kernels run those.
        is_layer = any(word in node.op for word in LAYER_WORDS) and not node.attributes.get("training_mode")
        if not is_layer:
            return evaluate_trial(document, translation, inputs, trial=0)
        if not is_convertible:
            raise Unsupported("it cannot be worked out on constants")
        return [evaluate_with_kernels(translation.opset, node, inputs)]

    # One constant that is repeated for each sample, such as zeros in the input's shape, is computed only once.
    if translation.batched:
        repeated = fold_repeated_sample(document, translation, inputs)
        if repeated:
            return [repeated]
    trial_count = len(translation.trial_batch_sizes)
    outputs_by_trial = [evaluate_trial(document, translation, inputs, trial) for trial in range(trial_count)]
    return [BatchDependent(arrays) for arrays in zip(*outputs_by_trial, strict=True)]


def evaluate_trial(
    document: Document, translation: Translation, inputs: Sequence[FoldedInput], trial: int
) -> list[np.ndarray]:
    """Return the current node's outputs at the trial batch size number `trial`, from ONNX's reference evaluator.

    A node that can make a huge tensor from small inputs is first checked against the available memory.

    An input that depends on the batch size (`BatchDependent`), such as a shape, has an array for each of a few trial
    sizes, and `trial` indexes those. An input that is None was left out.
    """
    node = translation.node
    arrays: list[np.ndarray | None] = []
    for x in inputs:
        if isinstance(x, BatchDependent):
            arrays.append(x.arrays[trial])
        else:
            arrays.append(None if x is None else x.array)
    if node.op in ("ConstantOfShape", "Expand", "Tile"):
        element_count = math.prod(map(int, np.asarray(arrays[-1])))  # the last input is a shape, or Tile's repeats
        if node.op == "Tile":
            element_count *= np.asarray(arrays[0]).size
        if any(isinstance(x, BatchDependent) for x in inputs):
            # A tensor this large is not a shape. The import then restarts without a batch axis, where it is constant.
            translation.require_separate_samples(element_count <= LARGEST_BATCH_DEPENDENT)
        memory.require(MOST_BYTES_PER_ELEMENT * element_count, f"the constant that node {node.name!r} makes")
    return evaluate_with_reference(document, node, arrays)


def fold_repeated_sample(
    document: Document, translation: Translation, inputs: Sequence[FoldedInput]
) -> BatchDependent | None:
    """Return the current node's output if it is one constant repeated for each sample, or else None.

    An example is a tensor of zeros in the input's shape. It is computed for a single sample, and then broadcast.

    `inputs` are the node's inputs, none of which is an activation. For ConstantOfShape and Expand, the last is the
    target shape. The real batch size is not known at import, so the result holds the output at each of a few trial
    batch sizes, and also at a batch of one, as `one_sample`.
    """
    node = translation.node
    first = inputs[0]
    one_sample = None
    if node.op == "ConstantOfShape":
        fill = evaluate_with_reference(document, node, [np.zeros(0, np.int64)])[0]  # an empty shape gives a scalar
        one_sample = broadcast_to_one_sample(translation, Constant(node.name, fill, "constant"), inputs[-1])
    elif node.op == "Expand" and isinstance(first, Constant):
        one_sample = broadcast_to_one_sample(translation, first, inputs[-1])
    elif node.op in ELEMENTWISE_OPS and all(map(is_same_for_every_sample, inputs)):
        samples = [x.one_sample if isinstance(x, BatchDependent) else x for x in inputs]
        (array,) = evaluate_with_reference(document, node, [constant_array(sample) for sample in samples])
        one_sample = Constant(node.outputs[0], array, "constant")
    if one_sample is None:
        return None
    shapes = [(batch_size, *one_sample.array.shape[1:]) for batch_size in translation.trial_batch_sizes]
    return BatchDependent(tuple(np.broadcast_to(one_sample.array, shape) for shape in shapes), one_sample)


def is_same_for_every_sample(value: FoldedInput) -> bool:
    """Return True for a constant with a single element, and for a tensor that repeats one sample along the batch.

    `value` is a constant, a tensor that depends only on the batch size, or None for an input that was left out.
    """
    if isinstance(value, BatchDependent):
        return value.one_sample is not None
    return value is not None and value.array.size == 1


def broadcast_to_one_sample(translation: Translation, x: Constant, target_shape: FoldedInput) -> Constant | None:
    """Return `x` broadcast to `target_shape` with a batch of one, or None if that shape has no batch axis.

    `target_shape` is worked out at a few trial batch sizes. It has a batch axis if its first size follows them.
    """
    shapes = [np.broadcast_shapes(x.array.shape, sizes) for sizes in translation.trial_sizes(target_shape)]
    if not translation.start_with_batch(shapes):
        return None
    shape = translation.sample_shape(shapes)
    node_name = translation.node.name
    check_shape(shape, f"the output of node {node_name!r}")
    memory.require(MOST_BYTES_PER_ELEMENT * math.prod(shape), f"the constant that node {node_name!r} makes")
    return Constant(x.name, np.broadcast_to(x.array, (1, *shape)), x.role)


def evaluate_with_kernels(opset: int, node: Node, inputs: Sequence[FoldedInput]) -> np.ndarray:
    """Return a layer's output for constant `inputs`, by importing it as a network of its own and running that.

    `node` is the ONNX node, and `opset` is its file's version. The first input becomes the network's input, under the
    arbitrary name ".x", and the others are the layer's weights or settings.
    """
    array = constant_array(inputs[0])
    translation = Translation(opset, batched=False, batch_size=None)
    translation.node = node
    x = Computed(translation.builder.input(".x", array.shape), array.shape)
    y = CONVERTERS[node.op].function(translation, x, *inputs[1:], **node.attributes)
    assert isinstance(y, Computed)
    network = Network(translation.builder.finish([y.name], batched=False))
    # The whole array is run as 1 sample. The lambda gives the network's inputs for `rows`, a slice of the samples.
    (result,) = network.outputs((y.name,), 1, lambda rows: [np.ascontiguousarray(array[None][rows], np.float32)])
    return result[0].astype(array.dtype)


def evaluate_with_reference(document: Document, node: Node, arrays: Sequence[np.ndarray | None]) -> list[np.ndarray]:
    """Return a node's outputs for the input `arrays`, by running it alone in ONNX's reference evaluator.

    A node of an old opset is converted first. An optional output that has no name is returned as 0.

    Raises:
        Unsupported: If the conversion or the evaluation fails.
    """
    from onnx import helper, reference, version_converter

    feeds = {name: array for name, array in zip(node.inputs, arrays, strict=True) if array is not None}
    output_names = [name for name in node.outputs if name]
    try:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in output_names]
        graph = helper.make_graph([document.node_protos[node.name]], "fold", inputs, outputs)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", document.opset)])
        if document.opset < TRUSTED_OPSET:
            model = version_converter.convert_version(model, TRUSTED_OPSET)
        with np.errstate(all="ignore"):
            results = reference.ReferenceEvaluator(model).run(None, feeds)
        results_by_name = dict(zip(output_names, results, strict=True))
        return [np.asarray(results_by_name.get(name, 0)) for name in node.outputs]
    except Exception as error:  # the converter and the evaluator raise errors of many types
        raise Unsupported(f"it cannot be worked out on constants ({str(error)[:100]})") from None
