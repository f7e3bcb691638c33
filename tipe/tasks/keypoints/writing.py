"""Writes what `tipe predict --out` gives for keypoints.

A video NAME gets NAME.csv and NAME_points.mp4. Still images share points.csv, and each gets NAME_points.jpg. The tables
are DeepLabCut's: they have every point, with its score as the "likelihood".
"""

import contextlib
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
from PIL import Image

from tipe.data.files.annotations import DRAWN_POINTS
from tipe.data.files.annotations.deeplabcut_csv import HEADER, SCORE, header_of
from tipe.data.images.frames import timing_of
from tipe.data.images.samples import Sample
from tipe.data.sources.listing import VIDEOS
from tipe.errors import DataError, FileError
from tipe.support.files import atomic_write, make_folder
from tipe.support.text import csv_text
from tipe.tasks.keypoints.drawing import draw_points
from tipe.tasks.predicting import unique_stem
from tipe.tasks.records import Record

SCORER = "tipe"
STILLS = "points"  # the stem of the table for still images

RowWriter = Callable[[str | int, np.ndarray], None]  # takes an image's name or a frame's number, and its points
FrameWriter = Callable[[Image.Image], None]


class PointWriter:
    """Writes predictions into a folder, in a `with` block. A file appears once it is complete."""

    def __init__(self, folder: Path, names: tuple[str, ...], threshold: float) -> None:
        """Keep the points' `names`, and the `threshold` from which one is drawn."""
        self.folder = folder
        self.names = names
        self.threshold = threshold
        self._taken_stems = {STILLS}
        self._stills = contextlib.ExitStack()
        self._video = contextlib.ExitStack()
        self._write_still_row: RowWriter | None = None

    def __enter__(self) -> Self:
        make_folder(self.folder)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        """Finish the files. An unreadable input is reported after all the others, whose results are then kept."""
        failure: Any = (None, None, None) if isinstance(error, DataError) else (kind, error, traceback)
        with contextlib.ExitStack() as both:
            both.callback(self._stills.__exit__, *failure)
            self._video.__exit__(*failure)

    def write(self, sample: Sample, rows: np.ndarray) -> Record:
        """Write one image's rows of x, y and score. Return the paths of its "table" and its "overlay"."""
        shown = np.where(rows[:, 2:] >= self.threshold, rows[:, :2], np.nan)
        drawing = draw_points(sample.image, shown)
        if sample.index is not None and sample.file.lower().endswith(VIDEOS):
            return self._write_frame(sample, rows, drawing)

        table = self.folder / f"{STILLS}.csv"
        if not self._write_still_row:
            self._write_still_row = self._stills.enter_context(table_writer(table, self.names))
        self._write_still_row(sample.name if sample.index is None else f"{sample.name}[{sample.index}]", rows)
        overlay = self.folder / f"{unique_stem(sample, self._taken_stems)}{DRAWN_POINTS}"
        with atomic_write(overlay) as file:
            drawing.save(file, "JPEG", quality=90)
        return {"table": str(table), "overlay": str(overlay)}

    def _write_frame(self, sample: Sample, rows: np.ndarray, drawing: Image.Image) -> Record:
        """Add a frame to its video's two files. The first frame finishes those of the video before."""
        assert sample.index is not None
        if sample.index == 0:
            self._video.close()
            stem = unique_stem(sample._replace(index=None), self._taken_stems)
            table = self.folder / f"{stem}.csv"
            overlay = self.folder / f"{stem}_points.mp4"
            self._write_row = self._video.enter_context(table_writer(table, self.names))
            self._encode = self._video.enter_context(video_writer(overlay, timing_of(sample.file).rate, drawing.size))
            self._paths = {"table": str(table), "overlay": str(overlay)}
        self._write_row(sample.index, rows)
        self._encode(drawing)
        return self._paths


@contextlib.contextmanager
def table_writer(path: Path, names: tuple[str, ...]) -> Iterator[RowWriter]:
    """Yield a function that adds a row to a new table. It replaces only a table of tipe's own predictions."""
    if path.exists():
        old_header = header_of(str(path))
        if not old_header or SCORER not in old_header[0] or SCORE not in old_header[-1]:
            raise FileError(f"{path} is not a table of tipe's predictions, so it is not replaced; give another --out")
    columns = [(SCORER, name, coordinate) for name in names for coordinate in ("x", "y", SCORE)]
    with atomic_write(path) as file:
        file.write(csv_text(zip(HEADER, *columns, strict=True)).encode())

        def write_row(name: str | int, rows: np.ndarray) -> None:
            file.write(csv_text([[name, *rows.astype(np.float64).round(4).ravel().tolist()]]).encode())

        yield write_row


@contextlib.contextmanager
def video_writer(path: Path, rate: Fraction, size: tuple[int, int]) -> Iterator[FrameWriter]:
    """Yield a function that adds a frame to a new H.264 video, of that width and height and `rate` frames a second."""
    import av

    with atomic_write(path) as file, av.open(file, "w", format="mp4") as video:
        stream: Any = video.add_stream("h264", rate, options={"preset": "veryfast"})
        stream.width, stream.height = (side + side % 2 for side in size)  # the codec needs even sides

        def encode(frame: Image.Image) -> None:
            video.mux(stream.encode(av.VideoFrame.from_image(frame)))

        yield encode
        video.mux(stream.encode())
