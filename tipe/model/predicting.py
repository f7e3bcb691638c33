"""Predictions for files, as records."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tipe.dataset import Dataset
from tipe.graph.preparation import Preparation
from tipe.model.feed import Images
from tipe.model.insight import grad_cam
from tipe.model.tiling import mask_of
from tipe.readers import overlays
from tipe.readers.samples import Sample
from tipe.runtime.runner import Runner
from tipe.support.chunks import chunks
from tipe.tasks.base import Record, Task
from tipe.tasks.segment import Segment

CHUNK = 256  # images that are read before they are run


@dataclass
class Predictor:
    runner: Runner
    picture: Preparation | None
    task: Task
    top: int
    save_inputs: Path | None  # folders for what the model saw,
    explain: Path | None  # and for the same under its Grad-CAM map

    def records(self, samples: Iterator[Sample]) -> Iterator[Record]:
        numbers = itertools.count(1)
        for _, alike in itertools.groupby(samples, lambda sample: (sample.image.shape, sample.image.dtype)):
            for chunk in chunks(alike, CHUNK):
                yield from self._records(chunk, numbers)

    def _records(self, chunk: list[Sample], numbers: Iterator[int]) -> Iterator[Record]:
        data = Dataset(np.stack([sample.image for sample in chunk]), np.zeros(len(chunk)))
        images = Images(self.runner.engine.graph, self.picture, data)
        outputs = self.runner.first_output(len(chunk), images.read)
        maps = grad_cam(self.runner.engine, self.task.chosen(outputs), images.read) if self.explain else outputs
        for row, ((file, index, image), record) in enumerate(
            zip(chunk, self.task.records(outputs, self.top), strict=True)
        ):
            name = (
                f"{next(numbers)}-{Path(file or 'picture').stem[:50]}.png" if self.save_inputs or self.explain else ""
            )
            if self.save_inputs:
                overlays.write_image(image, self.save_inputs / name)
            if self.explain:
                overlays.write_image(overlays.heat_map(image, maps[row]), self.explain / name)
                record["explanation"] = str(self.explain / name)
            yield {"file": file, **({} if index is None else {"index": index}), **record}


def mask_records(runner: Runner, task: Segment, samples: Iterator[Sample], out: Path) -> Iterator[Record]:
    """Writes NAME_mask.png and NAME_overlay.png. Pictures of the same name are numbered."""
    taken: set[str] = set()
    for file, index, picture in samples:
        stem = Path(file or "picture").stem[:100] + ("" if index is None else f"_{index}")
        name = next(
            n for n in itertools.chain([stem], (f"{stem}_{i}" for i in itertools.count(2))) if n.casefold() not in taken
        )
        taken.add(name.casefold())
        mask, paths = mask_of(runner, task, picture), {kind: out / f"{name}_{kind}.png" for kind in ("mask", "overlay")}
        overlays.write_mask(paths["mask"], mask, task.names)
        overlays.write_overlay(paths["overlay"], picture, mask, task.names)
        written = {kind: str(path) for kind, path in paths.items()}
        yield {"file": file, **({} if index is None else {"index": index}), **written, **task.record(mask)}
