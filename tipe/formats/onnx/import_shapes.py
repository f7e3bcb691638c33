"""Converters for the ONNX operators that read shapes or move values about, such as Reshape, Slice, Pad and Resize.

A converter takes the node's inputs in order and its attributes by their ONNX names. It adds tipe layers to the
`translation`, and returns their output. `translation.py` explains the types of values, and the trial batch sizes.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tipe.formats.onnx.translation import (
    BatchDependent,
    Computed,
    Constant,
    Setting,
    Translation,
    Unsupported,
    Value,
    constant_array,
    constant_integers,
    constant_number,
    converts,
    require_computed,
)
from tipe.graph import Shape, check_shape
from tipe.ops.base import need
from tipe.ops.movement import Concat, Pad, Slice, Take, Transpose, Upsample, replaced
from tipe.ops.resizing import COORDINATES, Resize
from tipe.support.chunks import ceil_div
from tipe.support.records import LARGEST_FLOAT

# How a nearest-neighbour Resize rounds a coordinate, by the value of its attribute `nearest_mode`.
ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}
OPEN_SLICE_END = 2**31 - 1  # a Slice that ends here or later runs to the end of any axis


@converts("Identity", takes_integers=True)
def identity(translation: Translation, x: Computed) -> Computed:
    """Convert ONNX's Identity, which needs no layer."""
    return x


@converts("Shape", takes_integers=True)
def shape_of(translation: Translation, x: Computed, *, start: int = 0, end: int | None = None) -> BatchDependent:
    """Evaluate ONNX's Shape at import: return `x.shape[start:end]`, with the batch axis, at each trial batch size.

    The batch size is not known yet. So shapes are worked out at a few trial sizes, to find what depends on it.
    """
    return BatchDependent(tuple(np.array(shape[start:end], np.int64) for shape in translation.trial_shapes(x)))


@converts("Size", takes_integers=True)
def size_of(translation: Translation, x: Computed) -> BatchDependent:
    """Evaluate ONNX's Size at import: return the number of elements of `x` at each trial batch size.

    The batch size is not known yet. So sizes are worked out at a few trial ones, to find what depends on it.
    """
    return BatchDependent(tuple(np.array(math.prod(shape), np.int64) for shape in translation.trial_shapes(x)))


@converts("Reshape", takes_integers=True)
def reshape(translation: Translation, x: Computed, shape: Setting, *, allowzero: int = 0) -> Computed:
    """Convert ONNX's Reshape. The target `shape` is resolved at each trial batch size, and must keep the batch axis.

    There is one exception. PyTorch exports `as_strided` as a Reshape that flattens a batch of one, and then a Gather.
    Such a result is marked, so that the Gather's converter can restore the batch axis.
    """
    sample_size = math.prod(require_computed(x).shape)
    is_batch_of_one = translation.batched and translation.batch_size == 1
    flattens_all = isinstance(shape, Constant) and constant_integers(shape) in [(-1,), (sample_size,)]
    if is_batch_of_one and sample_size > 1 and flattens_all:
        return replace(translation.reshape(x, (sample_size,)), is_merged_with_batch=True)
    # Trying a few batch sizes shows whether the first axis follows the batch size, and the others do not.
    output_shapes = [
        resolved_reshape_target(input_shape, target, allowzero)
        for input_shape, target in zip(translation.trial_shapes(x), translation.trial_sizes(shape), strict=True)
    ]
    return translation.reshape(x, translation.sample_shape(output_shapes))


def resolved_reshape_target(input_shape: Shape, target: Shape, allowzero: int) -> Shape:
    """Return the `target` shape of an ONNX Reshape with its special sizes filled in.

    A 0 copies the input's size on that axis, unless `allowzero` is set. A -1 takes whatever is left.
    """
    if not allowzero:
        target = tuple(input_shape[axis] if size == 0 else size for axis, size in enumerate(target))
    product_of_others = -math.prod(target)  # the -1 only flips the sign
    return tuple(math.prod(input_shape) // product_of_others if size == -1 else size for size in target)


@converts("Flatten", takes_integers=True)
def flatten(translation: Translation, x: Computed, *, axis: int = 1) -> Computed:
    """Convert ONNX's Flatten, which makes a matrix by merging the axes before `axis`, and those from `axis` on."""
    # The result is worked out at a few trial batch sizes, to check that its first axis is still the batch.
    output_shapes: list[Shape] = [
        (math.prod(shape[:axis]), math.prod(shape[axis:])) for shape in translation.trial_shapes(x)
    ]
    return translation.reshape(x, translation.sample_shape(output_shapes))


@converts("Squeeze", takes_integers=True)
def squeeze(translation: Translation, x: Computed, axes: Setting | None = None) -> Computed:
    """Convert ONNX's Squeeze, which removes the given `axes`, or else every axis of size 1.

    `x.shape` leaves out the batch axis, whose size is `translation.batch_size` if the file fixes it. If that axis would
    be removed, the import restarts without a batch axis, and takes each whole tensor as one sample.
    """
    removes_batch_axis = axes is None and translation.batch_size == 1
    translation.require_separate_samples(not removes_batch_axis)
    removed = [translation.sample_axis(x, axis) for axis in constant_integers(axes)]
    if not removed:
        removed = [axis for axis, size in enumerate(x.shape) if size == 1]
    return translation.reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in removed))


@converts("Unsqueeze", takes_integers=True)
def unsqueeze(translation: Translation, x: Computed, axes: Setting) -> Computed:
    """Convert ONNX's Unsqueeze, which inserts axes of size 1. `axes` are their positions in the output.

    `axes` count the batch axis, which `x.shape` leaves out if `translation.batched`. If an axis is put before the batch
    axis, the import restarts unbatched, and takes each whole tensor as one sample.
    """
    sizes = list(require_computed(x).shape)
    new_axes = constant_integers(axes)
    output_rank = translation.rank(x) + len(new_axes)
    for axis in sorted(axis % output_rank for axis in new_axes):
        translation.require_separate_samples(axis != 0)
        sizes.insert(axis - translation.batched, 1)
    return translation.reshape(x, tuple(sizes))


@converts("Transpose", takes_integers=True)
def transpose(translation: Translation, x: Computed, *, perm: tuple[int, ...] = ()) -> Computed:
    """Convert ONNX's Transpose, which by default reverses the axes.

    tipe numbers axes without the batch axis. If `perm` moves that axis, the import restarts without one
    (`translation.batched` is then False), and takes each whole tensor as one sample.
    """
    perm = perm or tuple(reversed(range(translation.rank(x))))
    translation.require_separate_samples(perm[:1] == (0,))
    if translation.batched:
        perm = perm[1:]
    return translation.add(Transpose(tuple(translation.sample_axis(x, axis) for axis in perm)), x)


@converts("Concat", takes_integers=True)
def concat(translation: Translation, *inputs: Value, axis: int) -> Computed:
    """Convert ONNX's Concat of activations (`Computed`) and constants. Empty constants are left out.

    A `BatchDependent` input depends only on the batch size, and must be one constant repeated for each sample.
    """
    activation = next(x for x in inputs if isinstance(x, Computed))
    nonempty = [x for x in inputs if isinstance(x, Computed | BatchDependent) or constant_array(x).size]
    op = Concat(translation.sample_axis(activation, axis))  # tipe numbers axes without the batch axis
    # `operand` stores a constant in the graph, without its batch axis, and passes an activation through.
    return translation.add(op, *(translation.operand(x, translation.rank(activation)) for x in nonempty))


@converts("Split", takes_integers=True)
def split(
    translation: Translation, x: Computed, split: Setting | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Computed]:
    """Convert ONNX's Split to a Slice for each output.

    `split` lists the outputs' lengths along `axis`. Without it they are equal, except that the last may be shorter.
    `num_outputs` is ignored, since the node's outputs give their number.
    """
    axis = translation.sample_axis(x, axis)
    length = x.shape[axis]
    output_count = len(translation.node.outputs)
    equal_length = ceil_div(length, output_count)
    equal_lengths = [equal_length] * (output_count - 1)
    lengths = constant_integers(split) or [*equal_lengths, length - sum(equal_lengths)]
    need(sum(lengths) == length, f"parts of {lengths} do not make up an axis of {length}")
    outputs = []
    start = 0
    for output_length in lengths:
        outputs.append(translation.add(Slice(axis, start, output_length), x))
        start += output_length
    return outputs


@converts("Slice", takes_integers=True)
def slice_(
    translation: Translation,
    x: Computed,
    starts: Setting,
    ends: Setting,
    axes: Setting | None = None,
    steps: Setting | None = None,
) -> Computed:
    """Convert ONNX's Slice, which takes start:end:step along each of the `axes`, to a Slice layer for each axis.

    A slice that takes the whole batch axis needs no layer. Its end is at least the file's fixed `batch_size` or, if the
    file fixes none, at least OPEN_SLICE_END, a huge number that stands for "to the end".
    """
    start_values = constant_integers(starts)
    end_values = constant_integers(ends)
    x = require_computed(x)
    onnx_axes = constant_integers(axes) or range(len(start_values))
    step_values = constant_integers(steps) or [1] * len(start_values)
    for onnx_axis, start, end, step in zip(onnx_axes, start_values, end_values, step_values, strict=True):
        is_batch_axis = translation.batched and onnx_axis % translation.rank(x) == 0
        if is_batch_axis and start == 0 and step == 1 and end >= (translation.batch_size or OPEN_SLICE_END):
            continue
        axis = translation.sample_axis(x, onnx_axis)
        length = x.shape[axis]
        # ONNX clamps a start below -length to element 0 even for a negative step, where Python would take nothing.
        kept = range(length)[max(start, -length) : end : step]
        x = translation.add(Slice(axis, kept.start, len(kept), kept.step if len(kept) > 1 else 1), x)
    return x


@converts("Gather", takes_integers=True)
def gather(translation: Translation, x: Computed, indices: Value, *, axis: int = 0) -> Computed:
    """Convert ONNX's Gather, which is `np.take(x, indices, axis)`. The indices must be constant."""
    index_array = constant_array(indices, "its index")
    if require_computed(x).is_merged_with_batch:
        # PyTorch exports `as_strided` as a Reshape that flattens a batch of one together with its batch axis, and then
        # this Gather. The indices' first axis must be that batch of one, or else the import restarts unbatched.
        translation.require_separate_samples(index_array.shape[:1] == (1,))
        x = replace(x, is_merged_with_batch=False)
        index_array = index_array[0]
        axis = 1  # the flattened sample's axis, now that the batch axis is back in front of it
    axis = translation.sample_axis(x, axis)
    length = x.shape[axis]
    positions = constant_integers(np.where(index_array < 0, index_array + length, index_array))
    y = x if positions == tuple(range(length)) else translation.add(Take(axis, positions), x)
    return translation.reshape(y, (*x.shape[:axis], *index_array.shape, *x.shape[axis + 1 :]))


@converts("Pad", mode=["constant", "reflect", "edge", "wrap"], takes_integers=True)
def pad(
    translation: Translation,
    x: Computed,
    pads: Setting,
    value: Setting | None = None,
    axes: Setting | None = None,
    *,
    mode: str = "constant",
) -> Computed:
    """Convert ONNX's Pad. `pads` lists the amounts before each of the `axes`, and then those after each.

    A negative amount crops. `value` is the fill for the mode "constant".
    """
    onnx_axes = constant_integers(axes) or range(translation.rank(require_computed(x)))
    amounts = constant_integers(pads)
    before = [0] * len(x.shape)
    after = [0] * len(x.shape)
    axis_count = len(onnx_axes)
    for onnx_axis, at_start, at_end in zip(onnx_axes, amounts[:axis_count], amounts[axis_count:], strict=True):
        if not at_start and not at_end:
            continue
        axis = translation.sample_axis(x, onnx_axis)
        before[axis] = max(at_start, 0)
        after[axis] = max(at_end, 0)
        crop_start = max(-at_start, 0)
        crop_end = max(-at_end, 0)
        if crop_start or crop_end:
            x = translation.add(Slice(axis, crop_start, x.shape[axis] - crop_start - crop_end), x)

    # tipe's Pad op neither wraps nor reflects more than once.
    exceeds_axis = any(max(before[axis], after[axis]) >= length for axis, length in enumerate(x.shape))
    if mode == "wrap" or (mode == "reflect" and exceeds_axis):
        return add_padding_by_index(translation, x, before, after, mode)
    fill = 0 if value is None else float(np.clip(constant_number(value), -LARGEST_FLOAT, LARGEST_FLOAT))
    if not any(before + after):
        return x
    return translation.add(Pad(tuple(before), tuple(after), mode, fill), x)


def add_padding_by_index(
    translation: Translation, x: Computed, before: list[int], after: list[int], mode: str
) -> Computed:
    """Pad `x` as `np.pad` does in the given `mode`, by gathering along each axis, and return the result.

    `before` and `after` hold the amount of padding for each axis of a sample.
    """
    for axis, length in enumerate(x.shape):
        amounts = (before[axis], after[axis])
        check_shape((length + sum(amounts),), "its output")
        if any(amounts):
            indices = np.pad(np.arange(length), amounts, mode)  # type: ignore[call-overload]
            x = translation.add(Take(axis, tuple(indices)), x)
    return x


@converts("Expand", takes_integers=True)
def expand(translation: Translation, x: Computed, shape: Setting) -> Computed:
    """Convert ONNX's Expand, which broadcasts `x` with `shape`, to an Upsample that repeats the axes of size 1."""
    # The shapes are broadcast at a few trial batch sizes, to check that the first axis stays the batch.
    input_shapes = translation.trial_shapes(require_computed(x))
    targets = translation.trial_sizes(shape, min_length=translation.rank(x))
    broadcast = [np.broadcast_shapes(old, target) for old, target in zip(input_shapes, targets, strict=True)]
    output_shape = translation.sample_shape(broadcast)
    added_axis_count = len(output_shape) - len(x.shape)
    # New axes go in front, where they would displace the batch axis. So if there are any, the import restarts without
    # a batch axis, and takes each whole tensor as one sample.
    translation.require_separate_samples(added_axis_count == 0)
    x = translation.reshape(x, (1,) * added_axis_count + x.shape)
    factors = tuple(new // old for old, new in zip(x.shape, output_shape, strict=True))
    return translation.add(Upsample(factors), x)


@converts("Tile", takes_integers=True)
def tile(translation: Translation, x: Computed, repeats: Setting) -> Computed:
    """Convert ONNX's Tile, which is `np.tile(x, repeats)`, to a gather along each axis that is repeated."""
    for onnx_axis, count in enumerate(constant_integers(repeats)):
        if count != 1:
            axis = translation.sample_axis(x, onnx_axis)
            length = x.shape[axis]
            check_shape(replaced(x.shape, axis, count * length), "its output")
            x = translation.add(Take(axis, tuple(range(length)) * count), x)
    return x


@converts("Upsample", mode=["nearest", "linear"], takes_integers=True)
def upsample(translation: Translation, x: Computed, scales: Setting, *, mode: str = "nearest") -> Computed:
    """Convert ONNX's deprecated Upsample. It works like the Resize of opset 10, whose second input is the scales."""
    return resize(translation, x, scales, mode=mode)


@converts(
    "Resize",
    mode=["nearest", "linear"],
    coordinate_transformation_mode=COORDINATES,
    nearest_mode=ROUNDINGS,
    keep_aspect_ratio_policy=["stretch", "not_larger", "not_smaller"],
    antialias=[0],
    takes_integers=True,
)
def resize(
    translation: Translation,
    x: Computed,
    roi: Setting | None = None,
    scales: Setting | None = None,
    sizes: Setting | None = None,
    *,
    axes: tuple[int, ...] = (),
    coordinate_transformation_mode: str = "half_pixel",
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "round_prefer_floor",
    mode: str = "nearest",
    antialias: int = 0,
    cubic_coeff_a: float = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Computed:
    """Convert ONNX's Resize, with nearest-neighbour or linear interpolation, by `scales` or to `sizes`.

    The decorator lists the attribute values that are accepted. With those, `antialias`, `cubic_coeff_a`,
    `exclude_outside`, `extrapolation_value` and, from opset 11, `roi` have no effect, so they are ignored.
    """
    if translation.opset < 11:  # the second input is then the scales, and the coordinates are not a choice
        scales = roi
        coordinate_transformation_mode = "asymmetric"
    axes = axes or tuple(range(translation.rank(require_computed(x))))
    old_lengths = np.take(translation.trial_shapes(x)[0], axes)
    has_sizes = isinstance(sizes, BatchDependent) or (sizes is not None and constant_array(sizes).size > 0)
    if has_sizes:
        # The sizes may start with the batch size, so they are worked out at a few trial batch sizes. If the other sizes
        # vary with it, the import restarts without a batch axis.
        trials = translation.trial_sizes(sizes) if axes[0] == 0 else [constant_integers(sizes)]
        translation.require_separate_samples(len({trial[1:] for trial in trials}) == 1)
        new_lengths, factors = fit_aspect_ratio(old_lengths, np.array(trials[0]), keep_aspect_ratio_policy)
    else:
        factors = constant_array(scales).astype(np.float64)
        new_lengths = np.floor((factors * old_lengths).astype(np.float32))

    # Linear axes are collected for one final layer, and so are nearest-neighbour axes that only repeat each element.
    # Any other nearest-neighbour axis gets a gather (`Take`) of its own, inside the loop.
    linear_shape = list(x.shape)
    linear_factors = [1.0] * len(x.shape)
    repeats = [1] * len(x.shape)
    for onnx_axis, old, new, factor in zip(axes, old_lengths, map(int, new_lengths), factors, strict=True):
        if old == new and factor == 1:
            continue
        axis = translation.sample_axis(x, onnx_axis)
        check_shape(replaced(x.shape, axis, new), "its output")
        if mode == "linear":
            linear_shape[axis] = new
            linear_factors[axis] = factor
            continue
        if translation.opset < 11:
            nearest_mode = "floor" if factor >= 1 else "ceil"
        indices = nearest_indices(old, new, factor, coordinate_transformation_mode, nearest_mode)
        if np.array_equal(indices, np.arange(old).repeat(new // old)):
            repeats[axis] = int(new // old)
        else:
            x = translation.add(Take(axis, tuple(indices)), x)
    if set(linear_factors) != {1}:
        return add_linear_resize(translation, x, tuple(linear_shape), linear_factors, coordinate_transformation_mode)
    return translation.add(Upsample(tuple(repeats)), x) if max(repeats) > 1 else x


def fit_aspect_ratio(old_lengths: np.ndarray, wanted_lengths: np.ndarray, policy: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the new length and the scale factor of each axis of a Resize, under its `keep_aspect_ratio_policy`.

    "stretch" gives the wanted lengths. "not_larger" scales every axis by the smallest of the factors, and "not_smaller"
    by the largest.
    """
    factors = wanted_lengths / old_lengths
    if policy == "stretch":
        return wanted_lengths, factors
    factors[:] = factors.min() if policy == "not_larger" else factors.max()
    return np.floor(factors * old_lengths + 0.5), factors


def nearest_indices(old_length: int, new_length: int, factor: float, coordinates: str, nearest_mode: str) -> np.ndarray:
    """Return, for each output pixel along an axis of a nearest-neighbour Resize, the index of its input pixel.

    `coordinates` is ONNX's `coordinate_transformation_mode`, and `nearest_mode` is how it rounds.
    """
    positions = COORDINATES[coordinates](np.arange(new_length), old_length, new_length, factor)
    positions = np.round(positions, 5)  # so that a float's error does not decide a tie
    return np.clip(ROUNDINGS[nearest_mode](positions), 0, old_length - 1).astype(int)


def add_linear_resize(
    translation: Translation, x: Computed, shape: Shape, factors: list[float], coordinates: str
) -> Computed:
    """Add a layer that interpolates each sample of `x` linearly to `shape`, and return its output.

    The scale `factors` are stored only if they differ from the ratios of the sizes, as when a size was floored.
    `coordinates` is ONNX's `coordinate_transformation_mode`, which maps output pixels to positions in the input.
    """
    if x.is_integer:
        raise Unsupported("it interpolates integers")
    are_size_ratios = np.allclose(np.multiply(factors, x.shape), shape, rtol=1e-7, atol=0)
    return translation.add(Resize(shape, coordinates, None if are_size_ratios else tuple(factors)), x)


@converts("DepthToSpace", "SpaceToDepth", mode=["DCR", "CRD"], takes_integers=True)
def shuffle_pixels(translation: Translation, x: Computed, *, blocksize: int, mode: str = "DCR") -> Computed:
    """Convert ONNX's DepthToSpace (pixel shuffle) or SpaceToDepth (its inverse) to a transpose between two reshapes.

    Both move values between the channels and square blocks of pixels. In the mode "DCR" the place in a block varies
    slowest along the channels, and in "CRD" it varies fastest.
    """
    need(translation.rank(x) == 4 and blocksize > 0, "expected images, and a blocksize above 0")
    # `leading` is empty, unless the import is unbatched and so keeps ONNX's first axis in `x.shape`.
    *leading, channels, height, width = x.shape
    # Each letter is an axis, as in einsum: c is the channel, h and w are a block's row and column,
    # and i and j are a pixel's row and column within its block.
    blocks_in_depth = "ijchw" if mode == "DCR" else "cijhw"
    blocks_in_space = "chiwj"
    sizes = {"i": blocksize, "j": blocksize}
    if translation.node.op == "DepthToSpace":
        input_axes = blocks_in_depth
        output_axes = blocks_in_space
        sizes |= {"c": channels // blocksize**2, "h": height, "w": width}
        output_shape = (channels // blocksize**2, height * blocksize, width * blocksize)
    else:
        input_axes = blocks_in_space
        output_axes = blocks_in_depth
        sizes |= {"c": channels, "h": height // blocksize, "w": width // blocksize}
        output_shape = (channels * blocksize**2, height // blocksize, width // blocksize)
    x = translation.reshape(x, (*leading, *(sizes[letter] for letter in input_axes)))
    moved_axes = [len(leading) + input_axes.index(letter) for letter in output_axes]
    x = translation.add(Transpose((*range(len(leading)), *moved_axes)), x)
    return translation.reshape(x, (*leading, *output_shape))
