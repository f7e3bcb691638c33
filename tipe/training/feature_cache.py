"""Runs the frozen start of a network once for each image, and not once an epoch."""

import contextlib
import hashlib
import math
import sqlite3
import time
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from tipe.augment import Change, check_images
from tipe.engine import WIDEST_BUNDLE, machine
from tipe.engine.plan import Job
from tipe.errors import FileError
from tipe.graph import Graph, needed_for
from tipe.graph.ends import LINEAR
from tipe.network import Network
from tipe.network.pooling import JOINED
from tipe.runtime.session import Reader
from tipe.support.files import make_folder
from tipe.support.native import Clock
from tipe.support.threads import mapped
from tipe.tasks.feed import Batch, Feed, ImageFeed
from tipe.training.progress import Counting
from tipe.training.ranks import Ranks
from tipe.training.signals import HeldSignals, stop_for

MOST_BYTES = 2**30  # of kept activations. It is no share of the memory, since a run must go the same way anywhere
SAVE_SECONDS = 2


def frontier(graph: Graph, live: Collection[str], outputs: Collection[str]) -> tuple[str, ...] | None:
    """The last activations that training cannot change. None if no layer with weights comes before them.

    A head's pools are kept before they are joined, so that they serve any head.
    """
    changing, found = set(live), dict[str, None]()
    for node in needed_for(graph.nodes, outputs):
        is_random = node.op == "Dropout" and node.attributes["rate"]
        if not changing.isdisjoint(node.inputs) or is_random or node.name.startswith(JOINED):
            found |= {name: None for name in node.inputs if name not in changing and name not in graph.tensors}
            changing.update(node.outputs)
    return tuple(found) if any(node.op in LINEAR for node in needed_for(graph.nodes, found)) else None


class FrozenLayers:
    """Runs them, on all the ranks together."""

    def __init__(self, ranks: Ranks, verbose: bool) -> None:
        self.ranks, self.verbose = ranks, verbose

    def outputs(self, network: Network, names: tuple[str, ...], count: int, read: Reader) -> list[np.ndarray]:
        arrays = [np.zeros((count, *network.shapes[name]), np.float32) for name in names]
        rows = range(count)[self.ranks.part(count)]
        with contextlib.closing(Counting(len(rows), "the frozen layers", self.verbose)) as progress:
            for chunk, outputs in self.chunks(network, names, rows, read):
                for array, output in zip(arrays, outputs, strict=True):
                    array[chunk] = output
                progress.advance(chunk.stop - rows.start)
        for array in arrays:
            self.ranks.sum(array)
        return arrays

    def chunks(
        self, network: Network, names: tuple[str, ...], rows: range, read: Reader
    ) -> Iterator[tuple[slice, Any]]:
        return ((chunk, plan.outputs) for chunk, plan in network.engine.sweep(Job(names), rows, read))


class FeatureStore(FrozenLayers):
    """Keeps the outputs in a file, by the pixels and the weights, for a run's every head and for after a kill.

    Batches are always full, so that a picture's bits do not depend on which others were run with it.
    """

    def __init__(self, path: Path, ranks: Ranks, verbose: bool) -> None:
        super().__init__(ranks, verbose)
        self.path = path
        self.seconds = 0.0  # that the last picture took

    def chunks(
        self, network: Network, names: tuple[str, ...], rows: range, read: Reader
    ) -> Iterator[tuple[slice, Any]]:
        make_folder(self.path.parent)
        try:
            with contextlib.closing(sqlite3.connect(self.path)) as store, HeldSignals(self.ranks.size == 1) as signals:
                store.execute("CREATE TABLE IF NOT EXISTS features (key TEXT PRIMARY KEY, floats BLOB)")
                makers, saved = [maker_of(network.graph, name) for name in names], time.monotonic()
                for start in rows[::WIDEST_BUNDLE]:
                    chunk = slice(start, min(start + WIDEST_BUNDLE, rows.stop))
                    yield chunk, self._chunk(store, network, dict(zip(names, makers, strict=True)), chunk, read)
                    if signals.received or chunk.stop == rows.stop or time.monotonic() - saved > SAVE_SECONDS:
                        store.commit()
                        saved = time.monotonic()
                    if signals.received:
                        stop_for(signals.received)
        except sqlite3.Error as error:
            raise FileError(f"cannot keep the features in {self.path}: {error}") from None

    def _chunk(
        self, store: sqlite3.Connection, network: Network, makers: dict[str, str], chunk: slice, read: Reader
    ) -> list[np.ndarray]:
        (images,) = read(chunk)
        check_images(images, range(chunk.start, chunk.stop))
        pictures = [digest.hexdigest()[:24] for digest in mapped(hashlib.sha256, images)]
        keys = [[f"{maker} {picture}" for picture in pictures] for maker in makers.values()]
        found = [
            [store.execute("SELECT floats FROM features WHERE key = ?", [key]).fetchone() for key in row]
            for row in keys
        ]
        if all(map(all, found)):
            joined = (np.frombuffer(b"".join(floats for (floats,) in row), np.float32) for row in found)
            return [floats.reshape(-1, *network.shapes[name]) for floats, name in zip(joined, makers, strict=True)]
        full = images[np.arange(WIDEST_BUNDLE) % len(images)]
        for _, plan in network.engine.sweep(Job(tuple(makers)), range(len(full)), partial(self._timed, full)):
            outputs = [output[: len(images)].copy() for output in plan.outputs]
        self.seconds = (time.perf_counter() - self._started) / len(full)
        for row, output in zip(keys, outputs, strict=True):
            store.executemany(
                "REPLACE INTO features VALUES (?, ?)", zip(row, map(np.ndarray.tobytes, output), strict=True)
            )
        return outputs

    def _timed(self, images: np.ndarray, rows: slice) -> list[np.ndarray]:
        self._started = time.perf_counter()  # once the plan is made
        return [images]


def maker_of(graph: Graph, name: str) -> str:
    """Stands for all that an activation depends on, but the picture."""
    checksum = 0
    for node in needed_for(graph.nodes, [name]):
        for tensor in graph.tensors.keys() & node.inputs:
            checksum ^= zlib_ng.crc32(graph.padded(tensor).data, zlib_ng.crc32(tensor.encode()))
    return f"{machine.instruction_set()} {checksum:08x} {name!a}"


def cache_bytes(feed: Feed, names: Collection[str], views: int) -> int:
    return 4 * views * len(feed) * sum(math.prod(feed.task.network.shapes[name]) for name in names)


class CachedFeed(ImageFeed):
    """A feed that gives the activations `names` in place of its images.

    The first view of an image is the image itself, and the others are augmented. An epoch takes each image's next.
    If the augmentation `moves` the targets, each view has its own.
    """

    def __init__(
        self,
        feed: Feed,
        names: tuple[str, ...],
        layers: FrozenLayers,
        views: int = 1,
        change: Change | None = None,
        seed: int = 0,
        moves: bool = False,
    ) -> None:
        super().__init__(feed.task, feed.data, feed.loss)
        self.given, self.views, self._change, self._seed = names, views, change, seed
        self._keys = feed.data.hashes if isinstance(layers, FeatureStore) else None  # so that folds share their views
        self._targets = (
            {name: np.stack([rows] * views) for name, rows in self.loss.targets(self.labels, self.task.size).items()}
            if moves
            else {}
        )
        self.arrays = [np.zeros((views, len(feed), *feed.task.network.shapes[name]), np.float32) for name in names]
        for view in range(views):
            outputs = layers.outputs(feed.task.network, names, len(feed), partial(self._view, view))
            for array, output in zip(self.arrays, outputs, strict=True):
                array[view] = output
        for kept in self._targets.values():  # each rank has moved those of its own part
            kept[:, np.setdiff1d(np.arange(len(feed)), np.arange(len(feed))[layers.ranks.part(len(feed))])] = 0
            layers.ranks.sum(kept)

    def _view(self, view: int, rows: slice) -> list[np.ndarray]:
        images, clock = self.images[rows], Clock()
        if not (view and self._change):
            return [images]
        check_images(images, range(rows.start, rows.stop))
        clock.seed, clock.step, views = self._seed, view, []
        for row, image in enumerate(images, rows.start):
            clock.first_sample = row if self._keys is None else int(self._keys[row])
            changed, targets = self._change(image[None], self.loss.targets(self.labels[[row]], self.task.size), clock)
            views.append(changed)
            for name, rows_of_views in self._targets.items():
                rows_of_views[view, row] = targets[name][0]
        return [np.concatenate(views)]

    def batch(self, rows: np.ndarray, part: slice, epoch: int) -> Batch:
        batch, views = super().batch(rows, part, epoch), (rows[part] + epoch) % self.views
        return batch._replace(
            targets=batch.targets | {name: kept[views, rows[part]] for name, kept in self._targets.items()}
        )

    def inputs(self, rows: Any, epoch: int = 0) -> list[np.ndarray]:
        views = 0 if self.views == 1 else (rows + epoch) % self.views
        return [array[views, rows] for array in self.arrays]
