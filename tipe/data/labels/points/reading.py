"""Reads annotated images, and places their keypoints on the upright images."""

import math
from dataclasses import replace

import numpy as np

from tipe.data.files import annotations
from tipe.data.files.annotations import Annotated, Annotations
from tipe.data.files.annotations.common import MOST_POINTS
from tipe.data.labels.annotated import Placer, decoded_splits
from tipe.data.labels.points.clips import stretch_keys
from tipe.data.labels.points.dataset import PosedImage, PosedImages, subject_sides
from tipe.data.options import ReadOptions
from tipe.data.sources.tree import NAMES_IN_NOTE, Tree
from tipe.errors import DataError, LimitError
from tipe.support.terminal import note
from tipe.support.text import counted, listed

STORED_SUBJECT_SIDE = 512  # pixels: images are stored no larger than is needed to give the subject this size
EDGE_TOLERANCE = 1  # pixel, within which a point past the edge is on it. So -1, which some write for hidden, is not
MOST_OUTSIDE_SHARE = 0.2  # of all the points. With more, the labels must be for other images


def from_annotations(export: Annotations, tree: Tree, options: ReadOptions) -> dict[str, PosedImages]:
    """Decode the images that an annotation tool's `export` describes, and return a data set for each split."""
    names = export.point_names
    if len(names) > MOST_POINTS:
        raise LimitError(f"{export.files[0]} names {len(names):,} keypoints; the limit is {MOST_POINTS:,}")
    refuse_several_subjects(export.items)
    items = annotations.placed(export, tree, "")
    points = upright_points(items, names, Placer("points", export.is_relative, options.orientation))

    subject_side = max(np.median(subject_sides(points)), STORED_SUBJECT_SIDE)
    least_zoom = 2.0 ** math.ceil(math.log2(STORED_SUBJECT_SIDE / subject_side))
    splits = {}
    for name, split in decoded_splits(items, tree, options, least_zoom).items():
        images = [PosedImage(image.pixels, points[row], image.size) for row, image in split.images.items()]
        assert split.origin.hashes is not None
        groups = stretch_keys(split.files, points[list(split.images)], split.origin.hashes)
        splits[name] = PosedImages.of(images, names, split.files, replace(split.origin, groups=groups))
    return splits


def refuse_several_subjects(items: list[Annotated]) -> None:
    """Raise a DataError if an image has one point twice, or two objects with points."""
    crowded = [item for item in items if has_several_subjects(item)]
    if not crowded:
        return
    are_dots = all(mark.is_region for mark in crowded[0].marks)
    other_task = "--task segment finds any number of dots" if are_dots else "--task detect finds their boxes"
    raise DataError(
        f"{counted(len(crowded), 'image')} with the keypoints of several subjects, such as {crowded[0].source}. "
        f"tipe finds the points of one subject in each image. Crop the images to one each; or {other_task}"
    )


def has_several_subjects(item: Annotated) -> bool:
    """Return whether an image has one point twice, or two objects with points. A point alone is no object."""
    names = [point.name for mark in item.marks for point in mark.points]
    object_count = sum(1 for mark in item.marks if mark.points and not mark.is_region)
    return object_count > 1 or len(set(names)) < len(names)


def upright_points(items: list[Annotated], names: tuple[str, ...], placer: Placer) -> np.ndarray:
    """Return the points in the pixels of the upright images, as (images, points, 2). One outside its image is NaN."""
    numbers = {name: number for number, name in enumerate(names)}
    points = np.full((len(items), len(names), 2), np.nan)
    outside = []
    for row, (item, header) in enumerate(placer.headers(items)):
        if not header:
            continue
        for name, x, y in (point for mark in item.marks for point in mark.points):
            points[row, numbers[name]] = (x, y)
        upright = placer.upright(points[row].copy(), item, header)
        height, width = header.size
        points[row] = upright.clip(0, (width, height)).round(3)
        for number in np.flatnonzero((np.abs(upright - points[row]) >= EDGE_TOLERANCE).any(axis=1)):
            x, y = upright[number]
            outside.append(f"{names[number]} at ({x:g}, {y:g}) of {width}x{height} pixels, for {item.source}")
            points[row, number] = np.nan
    placer.report()

    total = len(outside) + np.count_nonzero(~np.isnan(points[..., 0]))
    if len(outside) > max(1, MOST_OUTSIDE_SHARE * total):
        raise DataError(
            f"{len(outside):,} of {total:,} points lie outside their images, such as {outside[0]}. If the images were "
            "resized or cropped after labelling, use the originals. A point that is not visible must be blank"
        )
    if outside:
        note(f"{counted(len(outside), 'point')} outside the image, taken as hidden: {listed(outside, NAMES_IN_NOTE)}")
    return points
