"""Runs the frozen start of a network once for each image, and not once an epoch."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np

from tipe.augment import Change, check_images
from tipe.engine.plan import Job
from tipe.graph import Graph, needed_for
from tipe.graph.ends import LINEAR
from tipe.support.native import Clock
from tipe.support.terminal import bar
from tipe.tasks.feed import Feed, ImageFeed
from tipe.training.ranks import Ranks

MOST_BYTES = 2**30  # of kept activations. It is no share of the memory, since a run must go the same way anywhere


def frontier(graph: Graph, live: Collection[str], outputs: Collection[str]) -> tuple[str, ...] | None:
    """The last activations that training cannot change. None if no layer with weights comes before them."""
    changing, found = set(live), dict[str, None]()
    for node in needed_for(graph.nodes, outputs):
        if not changing.isdisjoint(node.inputs) or (node.op == "Dropout" and node.attributes["rate"]):
            found |= {name: None for name in node.inputs if name not in changing and name not in graph.tensors}
            changing.update(node.outputs)
    return tuple(found) if any(node.op in LINEAR for node in needed_for(graph.nodes, found)) else None


def cache_bytes(feed: Feed, names: Collection[str], views: int) -> int:
    return 4 * views * len(feed) * sum(math.prod(feed.task.network.shapes[name]) for name in names)


class CachedFeed(ImageFeed):
    """A feed that gives the activations `names` in place of its images.

    The first view of an image is the image itself, and the others are augmented. An epoch takes each image's next.
    """

    def __init__(
        self,
        feed: Feed,
        names: tuple[str, ...],
        ranks: Ranks,
        verbose: bool,
        views: int = 1,
        change: Change | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(feed.task, feed.data, feed.loss)
        self.given, self.views, self._change, self._seed = names, views, change, seed
        self.arrays = [np.zeros((views, len(feed), *feed.task.network.shapes[name]), np.float32) for name in names]
        rows = range(len(feed))[ranks.part(len(feed))]
        with bar(views * len(rows), "the frozen layers", shown=verbose, unit=" images", delay=0.5) as progress:
            for view in range(views):
                for chunk, plan in feed.task.network.engine.sweep(Job(names), rows, partial(self._view, view)):
                    for array, output in zip(self.arrays, plan.outputs, strict=True):
                        array[view, chunk] = output
                    progress.update(plan.samples)
        for array in self.arrays:
            ranks.sum(array)

    def _view(self, view: int, rows: slice) -> list[np.ndarray]:
        images, clock = self.images[rows], Clock()
        if not (view and self._change):
            return [images]
        clock.seed, clock.step, clock.first_sample = self._seed, view, rows.start
        check_images(images, range(rows.start, rows.stop))
        return [self._change(images, self.loss.targets(self.labels[rows], self.task.size), clock)[0]]

    def inputs(self, rows: Any, epoch: int = 0) -> list[np.ndarray]:
        views = 0 if self.views == 1 else (rows + epoch) % self.views
        return [array[views, rows] for array in self.arrays]
