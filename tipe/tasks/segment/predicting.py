"""Predicts masks for files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tipe.data.images.samples import Sample, samples
from tipe.errors import ArgumentError
from tipe.tasks.predicting import unique_stem
from tipe.tasks.predictor import Predictor
from tipe.tasks.records import PredictOptions, Record
from tipe.tasks.segment import overlays, tiling


def mask_records(predictor: Predictor, files: Any, options: PredictOptions) -> Iterator[Record]:
    """Return an iterator that writes NAME_mask.png and NAME_overlay.png for each image, and gives its record.

    A record is a dict with the image's file, those two paths, and the share of the image that each class covers.
    `files` may be image files, folders, videos, data files such as .npz, or Pillow images. `predictor` holds the
    network and its class names, and `options` are those of `Model.predict_files`.
    """
    if options.save_inputs or options.explain or options.digit:
        raise ArgumentError("a model that segments writes an overlay, and has no other image to show")
    options.refuse_threshold(predictor.task)
    # How images become the input, without the cropping and centring that drawn digits get.
    preparation = predictor.image_preparation(digit=False)
    folder = options.out or Path("predicted")
    taken_names: set[str] = set()

    def predict(sample: Sample) -> Record:
        name = unique_stem(sample, taken_names)
        mask_path = folder / f"{name}_mask.png"
        overlay_path = folder / f"{name}_overlay.png"
        mask = tiling.mask_of(predictor.network, sample.image)
        overlays.write_mask(mask_path, mask, predictor.names)
        overlays.write_overlay(overlay_path, sample.image, mask, predictor.names)
        shares = tiling.shares_of(mask, predictor.names)
        return sample.source | {"mask": str(mask_path), "overlay": str(overlay_path), "shares": shares}

    # `samples` reads each image and prepares it. Its last argument lets the arrays in a data file pass unprepared, at
    # any size, if they have the model's channels.
    return map(predict, samples(files, lambda: preparation, preparation.takes_as_it_is))
