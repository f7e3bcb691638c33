"""Runs the frozen start of a network once for each image, and not once an epoch."""

import contextlib
import copy
import hashlib
import math
import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from zlib_ng import zlib_ng

from tipe.augment import Change, check_images
from tipe.data.dataset import Rows
from tipe.engine import WIDEST_BUNDLE, machine
from tipe.engine.plan import Job
from tipe.errors import FileError
from tipe.graph import Graph, Shape, nodes_needed_for
from tipe.graph.ends import LINEAR
from tipe.network import Network
from tipe.network.pooling import JOINED
from tipe.ops import op_of
from tipe.runtime.session import Reader
from tipe.support.files import make_folder
from tipe.support.native import Clock
from tipe.support.threads import parallel_map
from tipe.tasks.feed import Batch, Feed, ImageFeed
from tipe.training.progress import ImageProgress
from tipe.training.ranks import Ranks
from tipe.training.signals import HeldSignals, exit_for_signal

MOST_BYTES = 2**30  # of cached activations. It is no share of the memory, since a run must go the same way anywhere
COMMIT_SECONDS = 2  # the most work that a kill loses

Chunks = Iterator[tuple[list[int], Sequence[np.ndarray]]]  # some samples' rows, and each tensor's values for them


class Unstored(NamedTuple):
    """An `image` whose features are not in the store yet, with its `row` and the `keys` to store each tensor under."""

    row: int
    image: np.ndarray
    keys: list[str]


def frontier(graph: Graph, live: Collection[str], outputs: Collection[str]) -> tuple[str, ...] | None:
    """Return the last activations before the `outputs` that stay the same while the `live` tensors are trained.

    Return None if no layer with weights comes before them, so that caching them would save nothing.
    If the head reads pooled features from several stages of a backbone, those are returned as they are before being
    concatenated and standardised, so that the same cached values serve any head.
    """
    changing = set(live)
    constant: dict[str, None] = {}  # an ordered set
    for node in nodes_needed_for(graph.nodes, outputs):
        is_random = node.op == "Noise" or (node.op == "Dropout" and node.attributes["rate"])
        varies = is_random or op_of(node).mixes_samples  # each epoch shuffles the samples into other batches
        # A name that starts with JOINED marks the layers that join a backbone's pooled features for its head.
        if not changing.isdisjoint(node.inputs) or varies or node.name.startswith(JOINED):
            # `graph.tensors` has the stored tensors, such as weights, which are not activations.
            constant |= {name: None for name in node.inputs if name not in changing and name not in graph.tensors}
            changing.update(node.outputs)
    saves_work = any(node.op in LINEAR for node in nodes_needed_for(graph.nodes, constant))
    return tuple(constant) if saves_work else None


class FrozenLayers:
    """Runs frozen layers on many images, which the MPI ranks share. It shows its progress if it is `verbose`."""

    def __init__(self, ranks: Ranks, verbose: bool, precision: str = machine.FLOAT32) -> None:
        """Set the MPI processes that share the images, whether to show a progress bar, and the products' precision."""
        self.ranks = ranks
        self.verbose = verbose
        self.precision = precision

    def in_precision(self, precision: str) -> Self:
        """Return a copy that computes in that precision."""
        layers = copy.copy(self)
        layers.precision = precision
        return layers

    def outputs(self, network: Network, names: tuple[str, ...], count: int, read: Reader) -> list[np.ndarray]:
        """Return the tensors of those `names` for `count` samples, whose inputs `read` gives.

        `read` takes a slice of the samples, and returns the network's inputs for them. Each MPI rank computes its share
        and leaves the rest at zero, so a sum gives every rank all of them.
        """
        arrays = [np.zeros((count, *network.shapes[name]), np.float32) for name in names]
        rows = range(count)[self.ranks.part(count)]
        with contextlib.closing(ImageProgress(len(rows), "the frozen layers", self.verbose)) as progress:
            done = 0
            for chunk, outputs in self.chunks(network, names, rows, read):
                for array, output in zip(arrays, outputs, strict=True):
                    array[chunk] = output
                done += len(chunk)
                progress.advance(done)
        for array in arrays:
            self.ranks.sum(array)
        return arrays

    def shown(self, rows: range) -> Iterator[int]:
        """Yield the `rows` of images that a feed runs the frozen layers on by itself, and show its progress."""
        with contextlib.closing(ImageProgress(len(rows), "the frozen layers", self.verbose)) as progress:
            for done, row in enumerate(rows, 1):
                yield row
                progress.advance(done)

    def chunks(self, network: Network, names: tuple[str, ...], rows: range, read: Reader) -> Chunks:
        """Run the network on the samples at `rows`, and yield each batch's rows with its values of the named tensors.

        `read` gives the inputs for a slice. The next batch overwrites the yielded arrays.
        """
        for chunk, plan in network.engine.sweep(Job(names, precision=self.precision), rows, read):
            yield list(range(chunk.start, chunk.stop)), plan.outputs


class FeatureStore(FrozenLayers):
    """Keeps the outputs in an SQLite file, by the image's pixels and the layers' weights.

    So a run computes them once for its probes, its folds and its head, and still has them after a kill.

    Attributes:
        seconds_an_image: The time that the last image took to compute; 0 if all were stored already.
    """

    def __init__(self, path: Path, ranks: Ranks, verbose: bool) -> None:
        """Set up a cache of features in the SQLite file at `path`, which is made on first use."""
        super().__init__(ranks, verbose)
        self.path = path
        # `compute` measures this, and a run estimates its remaining time from it.
        self.seconds_an_image = 0.0

    def chunks(self, network: Network, names: tuple[str, ...], rows: range, read: Reader) -> Chunks:
        """Yield some of the `rows` at a time, in any order, with their values of the named tensors: stored or computed.

        `read` gives the images for a slice. Those that the store lacks are gathered until they fill a batch of
        WIDEST_BUNDLE, the most samples that a SIMD vector holds on any processor. New values are committed every few
        seconds, so that a kill loses little. In a single process, a signal such as Ctrl-C waits for a commit.
        """
        make_folder(self.path.parent)
        tensor_keys = [tensor_key(network.graph, name, self.precision) for name in names]
        shapes = [network.shapes[name] for name in names]
        try:
            with contextlib.closing(sqlite3.connect(self.path)) as store, HeldSignals(self.ranks.size == 1) as signals:
                store.execute("CREATE TABLE IF NOT EXISTS features (key TEXT PRIMARY KEY, floats BLOB)")
                committed_at = time.monotonic()
                waiting: list[Unstored] = []
                for start in rows[::WIDEST_BUNDLE]:
                    chunk = range(start, min(start + WIDEST_BUNDLE, rows.stop))
                    is_last = chunk.stop == rows.stop
                    (images,) = read(slice(chunk.start, chunk.stop))
                    check_images(images, chunk)
                    for row, image, digest in zip(chunk, images, parallel_map(hashlib.sha256, images), strict=True):
                        keys = [f"{tensor} {digest.hexdigest()[:24]}" for tensor in tensor_keys]
                        stored = stored_tensors(store, keys, shapes)
                        if stored:
                            yield [row], stored
                        else:
                            waiting.append(Unstored(row, image, keys))
                    while len(waiting) >= WIDEST_BUNDLE or (is_last and waiting):
                        batch = waiting[:WIDEST_BUNDLE]
                        del waiting[:WIDEST_BUNDLE]
                        yield [one.row for one in batch], self._compute_and_store(store, network, names, batch)
                    if signals.received or is_last or time.monotonic() - committed_at > COMMIT_SECONDS:
                        store.commit()
                        committed_at = time.monotonic()
                    if signals.received:
                        exit_for_signal(signals.received)
        except sqlite3.Error as error:
            raise FileError(f"cannot keep the features in {self.path}: {error}") from None

    def _compute_and_store(
        self, store: sqlite3.Connection, network: Network, names: tuple[str, ...], batch: list[Unstored]
    ) -> list[np.ndarray]:
        """Return the named tensors for a batch of images, and store each image's values as raw float32."""
        outputs = self.compute(network, names, np.stack([one.image for one in batch]))
        for index, one in enumerate(batch):
            values = [output[index].tobytes() for output in outputs]
            store.executemany("REPLACE INTO features VALUES (?, ?)", zip(one.keys, values, strict=True))
        return outputs

    def compute(self, network: Network, names: tuple[str, ...], images: np.ndarray) -> list[np.ndarray]:
        """Return the named tensors for up to WIDEST_BUNDLE images, and note the time that the network took.

        The images are repeated to fill a batch of WIDEST_BUNDLE, the most that a SIMD vector holds on any processor.
        An image's results are then the same, bit for bit, however many others were run with it.
        """
        full_batch = images[np.arange(WIDEST_BUNDLE) % len(images)]
        started_at = 0.0

        def read(rows: slice) -> list[np.ndarray]:
            nonlocal started_at
            started_at = time.perf_counter()  # `sweep` compiles the pass before it reads, and that must not count
            return [full_batch]

        for _, plan in network.engine.sweep(Job(names, precision=self.precision), range(WIDEST_BUNDLE), read):
            outputs = [output[: len(images)].copy() for output in plan.outputs]
        # A run estimates its remaining time from this.
        self.seconds_an_image = (time.perf_counter() - started_at) / WIDEST_BUNDLE
        return outputs


def stored_tensors(store: sqlite3.Connection, keys: list[str], shapes: list[Shape]) -> list[np.ndarray] | None:
    """Return the tensors that are stored under those keys, in those shapes; or None if any is missing."""
    tensors = []
    for key, shape in zip(keys, shapes, strict=True):
        entry = store.execute("SELECT floats FROM features WHERE key = ?", [key]).fetchone()
        if entry is None:
            return None
        tensors.append(np.frombuffer(entry[0], np.float32).reshape(shape))
    return tensors


def tensor_key(graph: Graph, name: str, precision: str) -> str:
    """Return a text that stands for all that an activation depends on, apart from the image.

    It is the activation's key in the cache of features. It has a checksum of the weights that lead to the activation,
    and the processor's instruction set and number format, on which the last bits of the result depend.
    """
    inputs = {tensor for node in nodes_needed_for(graph.nodes, [name]) for tensor in node.inputs}
    checksum = 0
    for tensor in sorted(inputs & graph.tensors.keys()):
        checksum = zlib_ng.crc32(graph.padded(tensor).data, zlib_ng.crc32(tensor.encode(), checksum))
    arithmetic = " ".join([machine.instruction_set(), *machine.narrow_formats(precision)[:1]])
    return f"{arithmetic} {checksum:08x} {name!a}"


def cache_bytes(feed: Feed, names: Collection[str], views: int) -> int:
    """Return the bytes that the named float32 activations take, for `views` augmented versions of each sample."""
    shapes = feed.predictor.network.shapes
    return 4 * views * len(feed) * sum(math.prod(shapes[name]) for name in names)


class FixedViews(NamedTuple):
    """The versions of each image that frozen layers are run on. The first is the image itself.

    Attributes:
        number: How many there are.
        augment: The function that makes the others.
        seed: The run's seed.
        moves_targets: Whether each view has targets of its own.
    """

    number: int = 1
    augment: Change | None = None
    seed: int = 0
    moves_targets: bool = False


ONLY_THE_IMAGE = FixedViews()


class CachedFeed(ImageFeed):
    """A feed that gives the activations `names` in place of its images. Each epoch takes an image's next view."""

    def __init__(
        self, feed: Feed, names: tuple[str, ...], layers: FrozenLayers, views: FixedViews = ONLY_THE_IMAGE
    ) -> None:
        """Run the frozen layers on every view of every image now, and keep the activations in memory.

        Args:
            feed: The feed of images that this one replaces.
            names: The activations to keep, which batches then give in place of images.
            layers: Runs the frozen layers, and may have their outputs stored already.
            views: How many fixed versions there are of each image, and the augmentation that makes them. If it moves
                targets such as masks or boxes, each view keeps its own.
        """
        super().__init__(feed.predictor, feed.data, feed.loss)
        network = feed.predictor.network
        count = len(feed)
        self.input_names = names
        self.views = views
        # With a store on disk, an image's checksum seeds its augmentation in place of its row. Every cross-validation
        # fold then makes the same views of it, and finds their features stored.
        self._view_keys = feed.data.hashes if isinstance(layers, FeatureStore) else None
        self._moved_targets = {}  # each as [view][sample]
        if views.moves_targets:
            targets = self.loss.targets(self.labels, self.predictor.size)
            self._moved_targets = {name: np.stack([array] * views.number) for name, array in targets.items()}
        self.activations_by_view = [
            np.zeros((views.number, count, *network.shapes[name]), np.float32) for name in names
        ]
        for view in range(views.number):
            outputs = layers.outputs(network, names, count, partial(self._make_view, view))
            for array, output in zip(self.activations_by_view, outputs, strict=True):
                array[view] = output

        # Each MPI rank has moved only its own share's targets. Zeroing the rest and summing gives every rank them all.
        is_of_other_ranks = np.ones(count, bool)
        is_of_other_ranks[layers.ranks.part(count)] = False
        for array in self._moved_targets.values():
            array[:, is_of_other_ranks] = 0
            layers.ranks.sum(array)

    def _make_view(self, view: int, rows: slice) -> list[np.ndarray]:
        """Return one fixed augmented version ("view") of the images at the `rows`. View 0 is the images themselves.

        Targets that move with an image, such as masks or boxes, are kept in `_moved_targets` for `batch` to use.
        """
        images = self.images[rows]
        if view == 0 or not self.views.augment:
            return [images]
        check_images(images, range(rows.start, rows.stop))
        # The clock's fields seed the augmentation, so an image's view is always the same. The image is known by its
        # checksum if there are `_view_keys`, and otherwise by its row.
        clock = Clock()
        clock.seed = self.views.seed
        clock.step = view
        augmented = []
        for row, image in enumerate(images, rows.start):
            clock.first_sample = row if self._view_keys is None else int(self._view_keys[row])
            targets = self.loss.targets(self.labels[[row]], self.predictor.size)
            changed, targets = self.views.augment(image[None], targets, clock)
            augmented.append(changed)
            for name, array in self._moved_targets.items():
                array[view, row] = targets[name][0]
        return [np.concatenate(augmented)]

    def batch(self, rows: np.ndarray, share: slice, epoch: int) -> Batch:
        """Return this MPI rank's `share` of the batch of samples at `rows`, with cached activations as its inputs.

        Each epoch takes a sample's next view (fixed augmented version). Targets that moved with the view, such as masks
        or boxes, replace the original ones.
        """
        batch = super().batch(rows, share, epoch)
        views = (rows[share] + epoch) % self.views.number
        moved = {name: array[views, rows[share]] for name, array in self._moved_targets.items()}
        return batch._replace(targets=batch.targets | moved)

    def inputs(self, rows: Rows, epoch: int = 0) -> list[np.ndarray]:
        """Return the cached activations of the samples at `rows`, as an array for each cached tensor.

        The cache is indexed by [view][sample], where a view is a fixed augmented version of the image. One view of each
        sample is returned: samples start at different views, and each epoch takes the next.
        """
        numbers = np.arange(len(self))[rows]  # type: ignore[index]
        return [array[(numbers + epoch) % self.views.number, numbers] for array in self.activations_by_view]
