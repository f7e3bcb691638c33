"""Converters for operators that move values about, or read shapes."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tipe.formats.onnx.translation import (
    Flow,
    Known,
    PerBatch,
    Translation,
    Unsupported,
    constant,
    converts,
    flow,
    integers,
    number,
)
from tipe.graph import check_shape
from tipe.ops.base import need
from tipe.ops.movement import Concat, Pad, Slice, Take, Transpose, Upsample, replaced
from tipe.ops.resizing import COORDINATES, Resize
from tipe.support.chunks import ceil_div
from tipe.support.records import LARGEST_FLOAT

ROUNDINGS: dict[str, Any] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}


@converts("Identity", moves=True)
def identity(t: Translation, x: Flow) -> Flow:
    return x


@converts("Shape", moves=True)
def shape(t: Translation, x: Flow, *, start: int = 0, end: int | None = None) -> PerBatch:
    return PerBatch(tuple(np.array(sizes[start:end], np.int64) for sizes in t.shapes(x)))


@converts("Size", moves=True)
def size(t: Translation, x: Flow) -> PerBatch:
    return PerBatch(tuple(np.array(math.prod(sizes), np.int64) for sizes in t.shapes(x)))


@converts("Reshape", moves=True)
def reshape(t: Translation, x: Flow, shape: Any, *, allowzero: int = 0) -> Flow:
    size = math.prod(flow(x).shape)
    if t.batched and t.batch == 1 < size and isinstance(shape, Known) and integers(shape) in [(-1,), (size,)]:
        return replace(t.reshape(x, (size,)), is_flat=True)  # the first half of PyTorch's as_strided
    results = []
    for old, new in zip(t.shapes(flow(x)), t.sizes(shape), strict=True):
        new = tuple(old[axis] if size == 0 and not allowzero else size for axis, size in enumerate(new))
        results.append(tuple(math.prod(old) // -math.prod(new) if size == -1 else size for size in new))
    return t.reshape(x, t.per_sample(results))


@converts("Flatten", moves=True)
def flatten(t: Translation, x: Flow, *, axis: int = 1) -> Flow:
    return t.reshape(x, t.per_sample([(math.prod(old[:axis]), math.prod(old[axis:])) for old in t.shapes(x)]))


@converts("Squeeze", moves=True)
def squeeze(t: Translation, x: Flow, axes: Any = None) -> Flow:
    t.keep_apart(axes is not None or t.batch != 1)
    gone = [t.axis(x, axis) for axis in integers(axes)] or [i for i, size in enumerate(x.shape) if size == 1]
    return t.reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in gone))


@converts("Unsqueeze", moves=True)
def unsqueeze(t: Translation, x: Flow, axes: Any) -> Flow:
    sizes = list(flow(x).shape)
    for axis in sorted(axis % (t.rank(x) + len(integers(axes))) for axis in integers(axes)):
        t.keep_apart(axis)
        sizes.insert(axis - t.batched, 1)
    return t.reshape(x, tuple(sizes))


@converts("Transpose", moves=True)
def transpose(t: Translation, x: Flow, *, perm: tuple[int, ...] = ()) -> Flow:
    perm = perm or tuple(range(t.rank(x)))[::-1]
    t.keep_apart(perm[:1] == (0,))
    return t.add(Transpose(tuple(t.axis(x, axis) for axis in perm[t.batched :])), x)


@converts("Concat", moves=True)
def concat(t: Translation, *parts: Any, axis: int) -> Flow:
    x = next(part for part in parts if isinstance(part, Flow))
    parts = tuple(part for part in parts if isinstance(part, Flow | PerBatch) or constant(part).size)
    return t.add(Concat(t.axis(x, axis)), *(t.operand(part, t.rank(x)) for part in parts))


@converts("Split", moves=True)
def split(t: Translation, x: Flow, split: Any = None, *, axis: int = 0, num_outputs: int = 0) -> list[Flow]:
    axis, count = t.axis(x, axis), len(t.node.outputs)
    length, each = x.shape[axis], ceil_div(x.shape[axis], count)
    sizes = integers(split) or [each] * (count - 1) + [length - each * (count - 1)]
    need(sum(sizes) == length, f"parts of {sizes} do not make up an axis of {length}")
    return [t.add(Slice(axis, sum(sizes[:i]), size), x) for i, size in enumerate(sizes)]


@converts("Slice", moves=True)
def slice_(t: Translation, x: Flow, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Flow:
    starts, ends, x = integers(starts), integers(ends), flow(x)
    for axis, start, end, step in zip(
        integers(axes) or range(len(starts)), starts, ends, integers(steps) or [1] * len(starts), strict=True
    ):
        whole_batch = (start, step) == (0, 1) and end >= (t.batch or 2**31 - 1)
        if not (t.batched and axis % t.rank(x) == 0 and whole_batch):
            axis = t.axis(x, axis)
            kept = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
            x = t.add(Slice(axis, kept.start, len(kept), kept.step if len(kept) > 1 else 1), x)
    return x


@converts("Gather", moves=True)
def gather(t: Translation, x: Flow, indices: Any, *, axis: int = 0) -> Flow:
    index = constant(indices, "its index")
    if flow(x).is_flat:
        t.keep_apart(index.shape[:1] == (1,))
        x, index, axis = replace(x, is_flat=False), index[0], 1
    axis = t.axis(x, axis)
    places = integers(np.where(index < 0, index + x.shape[axis], index))
    y = x if places == tuple(range(x.shape[axis])) else t.add(Take(axis, places), x)
    return t.reshape(y, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


@converts("Pad", mode=["constant", "reflect", "edge", "wrap"], moves=True)
def pad(t: Translation, x: Flow, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant") -> Flow:
    axes, pads = integers(axes) or range(t.rank(flow(x))), integers(pads)
    before, after = [0] * len(x.shape), [0] * len(x.shape)
    for axis, first, last in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if first or last:
            axis = t.axis(x, axis)
            before[axis], after[axis] = max(first, 0), max(last, 0)
            if min(first, last) < 0:
                x = t.add(Slice(axis, max(-first, 0), x.shape[axis] + min(first, 0) + min(last, 0)), x)
    if mode == "wrap" or (mode == "reflect" and any(map(int.__ge__, before + after, x.shape * 2))):
        for axis, (length, *sides) in enumerate(zip(x.shape, before, after, strict=True)):
            check_shape((length + sum(sides),), "its output")
            x = t.add(Take(axis, tuple(np.pad(np.arange(length), sides, mode))), x) if any(sides) else x  # type: ignore[call-overload]
        return x
    fill = 0 if value is None else float(np.clip(number(value), -LARGEST_FLOAT, LARGEST_FLOAT))
    return t.add(Pad(tuple(before), tuple(after), mode, fill), x) if any(before + after) else x


@converts("Expand", moves=True)
def expand(t: Translation, x: Flow, shape: Any) -> Flow:
    pairs = zip(t.shapes(flow(x)), t.sizes(shape, t.rank(x)), strict=True)
    new = t.per_sample([np.broadcast_shapes(old, sizes) for old, sizes in pairs])
    t.keep_apart(len(new) == len(x.shape))
    x = t.reshape(x, (1,) * (len(new) - len(x.shape)) + x.shape)
    return t.add(Upsample(tuple(n // m for m, n in zip(x.shape, new, strict=True))), x)


@converts("Tile", moves=True)
def tile(t: Translation, x: Flow, repeats: Any) -> Flow:
    for axis, count in enumerate(integers(repeats)):
        if count != 1:
            axis = t.axis(x, axis)
            check_shape(replaced(x.shape, axis, count * x.shape[axis]), "its output")
            x = t.add(Take(axis, tuple(range(x.shape[axis])) * count), x)
    return x


@converts("Upsample", mode=["nearest", "linear"], moves=True)
def upsample(t: Translation, x: Flow, scales: Any, *, mode: str = "nearest") -> Flow:
    return resize(t, x, scales, mode=mode)


@converts(
    "Resize",
    mode=["nearest", "linear"],
    coordinate_transformation_mode=COORDINATES,
    nearest_mode=ROUNDINGS,
    keep_aspect_ratio_policy=["stretch", "not_larger", "not_smaller"],
    antialias=[0],
    moves=True,
)
def resize(
    t: Translation,
    x: Flow,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    axes: tuple[int, ...] = (),
    coordinate_transformation_mode: str = "half_pixel",
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "round_prefer_floor",
    mode: str = "nearest",
    antialias: int = 0,
    cubic_coeff_a: float = 0,  # these three change nothing in the modes that are read
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
) -> Flow:
    if t.opset < 11:
        scales, coordinate_transformation_mode = roi, "asymmetric"
    axes = axes or tuple(range(t.rank(flow(x))))
    old = np.take(t.shapes(x)[0], axes)
    if sizes is None or not (isinstance(sizes, PerBatch) or constant(sizes).size):
        factors = constant(scales).astype(np.float64)
        new = np.floor((factors * old).astype(np.float32))
    else:
        trials = t.sizes(sizes) if axes[0] == 0 else [integers(sizes)]
        t.keep_apart(len({trial[1:] for trial in trials}) == 1)
        new = np.array(trials[0])
        factors = new / old
        if keep_aspect_ratio_policy != "stretch":
            factors[:] = factors.min() if keep_aspect_ratio_policy == "not_larger" else factors.max()
            new = np.floor(factors * old + 0.5)
    repeats, shape, ratios = [1] * len(x.shape), list(x.shape), [1.0] * len(x.shape)
    for axis, m, n, factor in zip(axes, old, map(int, new), factors, strict=True):
        if (m, factor) == (n, 1):
            continue
        axis = t.axis(x, axis)
        check_shape(replaced(x.shape, axis, n), "its output")
        if mode == "linear":
            shape[axis], ratios[axis] = n, factor
            continue
        rounding = ROUNDINGS[nearest_mode if t.opset >= 11 else "floor" if factor >= 1 else "ceil"]
        places = COORDINATES[coordinate_transformation_mode](np.arange(n), m, n, factor)
        index = np.clip(rounding(np.round(places, 5)), 0, m - 1).astype(int)
        if np.array_equal(index, np.arange(m).repeat(n // m)):
            repeats[axis] = int(n // m)
        else:
            x = t.add(Take(axis, tuple(index)), x)
    if set(ratios) != {1}:
        if x.integer:
            raise Unsupported("it interpolates integers")
        are_ratios = np.allclose(np.multiply(ratios, x.shape), shape, 1e-7, 0)
        return t.add(Resize(tuple(shape), coordinate_transformation_mode, None if are_ratios else tuple(ratios)), x)
    return t.add(Upsample(tuple(repeats)), x) if max(repeats) > 1 else x


@converts("DepthToSpace", "SpaceToDepth", mode=["DCR", "CRD"], moves=True)
def shuffle_pixels(t: Translation, x: Flow, *, blocksize: int, mode: str = "DCR") -> Flow:
    need(t.rank(x) == 4 and blocksize > 0, "expected images, and a blocksize above 0")
    (*lead, c, h, w), b = x.shape, blocksize
    deep = "ijchw" if mode == "DCR" else "cijhw"  # i and j run within a block
    if t.node.op == "DepthToSpace":
        old, new, sizes, result = deep, "chiwj", {"c": c // b**2, "h": h, "w": w}, (c // b**2, h * b, w * b)
    else:
        old, new, sizes, result = "chiwj", deep, {"c": c, "h": h // b, "w": w // b}, (c * b**2, h // b, w // b)
    x = t.reshape(x, (*lead, *(sizes.get(letter, b) for letter in old)))
    order = (*range(len(lead)), *(len(lead) + old.index(letter) for letter in new))
    return t.reshape(t.add(Transpose(order), x), (*lead, *result))
