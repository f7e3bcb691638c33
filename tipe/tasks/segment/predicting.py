"""Masks for files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tipe.data.images.samples import Sample, samples
from tipe.errors import ArgumentError
from tipe.tasks.base import Task
from tipe.tasks.predicting import unique_stem
from tipe.tasks.records import PredictOptions, Record
from tipe.tasks.segment import overlays, tiling


def mask_records(task: Task, files: Any, options: PredictOptions) -> Iterator[Record]:
    """Writes NAME_mask.png and NAME_overlay.png. Pictures of the same name are numbered."""
    if options.save_inputs or options.explain or options.digit:
        raise ArgumentError("a model that segments writes an overlay, and has no other picture to show")
    options.refuse_threshold(task.name)
    record, out, taken = task.pictures_for(task.network, False), options.out or Path("predicted"), set[str]()

    def written(sample: Sample) -> Record:
        name = unique_stem(sample, taken)
        mask, paths = tiling.mask_of(task.network, sample.image), [out / f"{name}_{k}.png" for k in ("mask", "overlay")]
        overlays.write_mask(paths[0], mask, task.names)
        overlays.write_overlay(paths[1], sample.image, mask, task.names)
        found = {"mask": str(paths[0]), "overlay": str(paths[1]), "shares": tiling.shares_of(mask, task.names)}
        return sample.source | found

    return map(written, samples(files, lambda: record, lambda images: images.shape[1] == record.channels))
