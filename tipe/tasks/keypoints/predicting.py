"""Predicts keypoints for files: as records, and with --out as DeepLabCut's tables and as drawings."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tipe.data.images.samples import samples
from tipe.errors import ArgumentError
from tipe.graph.preparation import TILE
from tipe.tasks.keypoints.metrics import threshold_of
from tipe.tasks.keypoints.predictor import points_in
from tipe.tasks.keypoints.writing import PointWriter
from tipe.tasks.predictor import Predictor
from tipe.tasks.records import PredictOptions, Record


def record_of(rows: np.ndarray, names: tuple[str, ...], threshold: float) -> Record:
    """Return the record of one image's rows of x, y and score. A point under the `threshold` is None."""
    points = [{"x": x, "y": y, "score": score} if score >= threshold else None for x, y, score in rows.tolist()]
    return {"points": dict(zip(names, points, strict=True))}


def point_records(predictor: Predictor, files: Any, options: PredictOptions) -> Iterator[Record]:
    """Return an iterator over a record for each image or frame in the `files`. Only one is in memory at a time."""
    if options.save_inputs or options.explain or options.digit:
        raise ArgumentError("a keypoint model draws its points with --out, and has no other image to show")
    preparation = predictor.image_preparation(digit=False)
    threshold = threshold_of(predictor.graph) if options.threshold is None else options.threshold
    # Under TILE, images are read without resizing, since `points_in` fits them to the network itself.
    at_full_size = replace(preparation, resize=TILE, zoom=1)
    images = samples(files, lambda: at_full_size, lambda images: images.shape[1] == preparation.channels)

    def records() -> Iterator[Record]:
        writing = PointWriter(options.out, predictor.names, threshold) if options.out else contextlib.nullcontext()
        with writing as writer:
            for sample in images:
                _, height, width = sample.image.shape
                rows = points_in(predictor, sample.image, (width, height))
                paths = writer.write(sample, rows) if writer else {}
                yield sample.source | record_of(rows, predictor.names, threshold) | paths

    return records()
