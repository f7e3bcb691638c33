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
from tipe.readers import pictures
from tipe.readers.samples import Sample
from tipe.runtime.runner import Runner
from tipe.tasks.base import Record, Task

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
            while chunk := list(itertools.islice(alike, CHUNK)):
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
                pictures.write(image, self.save_inputs / name)
            if self.explain:
                pictures.write(pictures.overlay(image, maps[row]), self.explain / name)
                record["explanation"] = str(self.explain / name)
            yield {"file": file, **({} if index is None else {"index": index}), **record}
