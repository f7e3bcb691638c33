"""What cross-validation on a frozen backbone's features says of a run's choices. Only the training part is seen."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tipe.augment import Augment
from tipe.data.dataset import Dataset
from tipe.data.splitting import scrambled
from tipe.graph.preparation import Preparation
from tipe.network import Images, Network
from tipe.network.insight import flat
from tipe.network.pooling import pool_names
from tipe.network.ridge import MOST_ROWS, Ridge
from tipe.tasks import Task
from tipe.training.feature_cache import FeatureStore

PENALTIES = (1.0, 0.3, 3.0)  # the usual one first
BETTER = 0.005  # of skill, by which another head must beat the one before it
TRIED, MOST_TRIED = 48, 200  # pictures that a change is tried on; and for the crop, which takes an eighth of the set
HARM = 0.25  # the share of what the head gets right that an augmentation may lose
CLEAR = 2  # standard errors


class Head(NamedTuple):
    stages: int
    peaks: bool
    penalty: float = PENALTIES[0]


class Probe:
    """The `network` has the pools of every head that is to be tried: of `heads`, of which the first is the usual."""

    def __init__(
        self, network: Network, heads: Sequence[Head], task: type[Task], train: Dataset, store: FeatureStore
    ) -> None:
        self.network, self.heads, self.train, self.store = network, heads, train, store
        self.targets, self.weights = task.probe_targets(train)
        self.keys = np.arange(len(train)) if train.hashes is None else train.hashes
        # Rare classes first.
        self.order = np.argsort(scrambled(self.keys, 0, 0) / 2.0**64 / self.weights, kind="stable")
        self.rows = self.order[:MOST_ROWS]
        self.features = self.features_of(train, {name for head in heads for name in self.names(head)})

    def names(self, head: Head) -> tuple[str, ...]:
        return pool_names(self.network.graph, head.stages, head.peaks)

    def features_of(self, data: Dataset, names: set[str] | tuple[str, ...]) -> dict[str, np.ndarray]:
        names = tuple(sorted(names))
        arrays = self.store.outputs(self.network, names, len(data), Images(self.network, data).read)
        return dict(zip(names, map(flat, arrays), strict=True))

    def ridge(self, head: Head, blocks: list[np.ndarray] | None = None) -> Ridge:
        """On the first pictures in `order`: all of `rows`, or as many as the `blocks` have."""
        blocks = blocks or [self.features[name][self.rows] for name in self.names(head)]
        rows = self.order[: len(blocks[0])]
        return Ridge(blocks, self.targets[rows], self.weights[rows], self.train.group_keys[rows], head.penalty)

    @functools.cached_property
    def head(self) -> Head:
        """First the stages, and then the penalty."""
        skill = functools.cache(lambda head: self.ridge(head).skill)

        def best_of(heads: Sequence[Head]) -> Head:
            skills = [skill(head) + (0 if i else BETTER) for i, head in enumerate(heads)]
            return heads[int(np.argmax(skills))]

        head = best_of(self.heads) if len(self.heads) > 1 else self.heads[0]
        return best_of([head._replace(penalty=penalty) for penalty in PENALTIES])

    @functools.cached_property
    def chosen_ridge(self) -> Ridge:
        return self.ridge(self.head)

    @property
    def blocks(self) -> list[np.ndarray]:
        """What the chosen head sees of every training picture."""
        return [self.features[name] for name in self.names(self.head)]

    def blocks_of(self, images: list[np.ndarray]) -> list[np.ndarray]:
        found = self.features_of(Dataset(np.stack(images), np.zeros(len(images))), self.names(self.head))
        return [found[name] for name in self.names(self.head)]

    def is_harmed_by(self, change: Callable[[np.ndarray, int], np.ndarray]) -> bool:
        """Whether changed pictures clearly lose their labels, in the eyes of a head that has not seen them."""
        ridge, rows = self.chosen_ridge, self.order[:TRIED]
        places, changed = np.arange(len(rows)), [change(self.train.read(row), int(self.keys[row])) for row in rows]
        before = ridge.agreement(ridge.predictions)[places]
        lost = before - ridge.agreement(ridge.predict(self.blocks_of(changed), places), places)
        return is_clear(before) and is_clear(lost) and lost.sum() > HARM * before.sum()

    @functools.cached_property
    def flips_harm(self) -> bool:
        return self.is_harmed_by(lambda image, _: image[..., ::-1])

    def crops_harm(self, share: float) -> bool:
        return self.is_harmed_by(lambda image, key: Augment(crop=share)(image[None], key, layout="NCHW")[0])

    def prefers(self, fit: Preparation) -> bool:
        """Whether pictures that are read so do clearly better than as the training part has them."""
        from tipe.data.images.samples import read_images

        rows, files = self.order[: min(max(TRIED, len(self.train) // 8), MOST_TRIED)], self.train.files
        if not (files and (record := self.train.preparation)):
            return False
        record = replace(record, resize=fit.resize, crop=fit.crop)
        images = list(read_images(record, [files[row] for row in rows]))
        if not all(isinstance(image, np.ndarray) for image in images):  # the names are not those of picture files
            return False
        ridges = [self.ridge(self.head, blocks) for blocks in (self.blocks_of(images), [b[rows] for b in self.blocks])]  # type: ignore[arg-type]
        theirs, ours = (r.agreement(r.predictions) / (r.predictions.std() + 1e-30) for r in ridges)
        return is_clear(theirs) and is_clear(theirs - ours)


def is_clear(gains: np.ndarray) -> bool:
    return bool(gains.mean() > CLEAR * gains.std() / math.sqrt(len(gains)))


def heads_among(stages: Sequence[int], peaks: Sequence[bool]) -> list[Head]:
    """One stage has no earlier ones to take peaks of."""
    return list(dict.fromkeys(Head(count, peak and count > 1) for count, peak in itertools.product(stages, peaks)))
