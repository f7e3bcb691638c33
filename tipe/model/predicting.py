"""Predictions for files, as records."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tipe.dataset import Dataset
from tipe.engine import Engine
from tipe.graph.preparation import Preparation
from tipe.model.feed import Images, first_outputs
from tipe.readers.samples import Sample
from tipe.tasks.base import Record, Task

CHUNK = 256  # images that are read before they are run


def records(
    engine: Engine,
    picture: Preparation | None,
    task: Task,
    samples: Iterator[Sample],
    top: int,
    save_inputs: Path | None,
) -> Iterator[Record]:
    numbers = itertools.count(1)
    for _, alike in itertools.groupby(samples, lambda sample: (sample.image.shape, sample.image.dtype)):
        while chunk := list(itertools.islice(alike, CHUNK)):
            data = Dataset(np.stack([sample.image for sample in chunk]), np.zeros(len(chunk)))
            outputs = first_outputs(engine, Images(engine.graph, picture, data), len(chunk))
            for (file, index, image), record in zip(chunk, task.records(outputs, top), strict=True):
                if save_inputs:
                    from tipe.readers.pictures import write

                    write(image, save_inputs / f"{next(numbers)}-{Path(file or 'picture').stem[:50]}.png")
                yield {"file": file, **({} if index is None else {"index": index}), **record}
