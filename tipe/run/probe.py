"""Probes a frozen backbone: a ridge regression on its features, cross-validated in closed form, stands in for the head.

Only the training split is ever probed.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tipe.augment import Augment
from tipe.data import Dataset
from tipe.data.splitting import scrambled
from tipe.errors import ArgumentError
from tipe.network import Network, pooling
from tipe.network.ridge import MOST_ROWS, Ridge
from tipe.run import models
from tipe.run.facts import HeadForm
from tipe.run.start import Start
from tipe.tasks import Task
from tipe.training.feature_cache import FeatureStore
from tipe.zoo.hub import PRESETS

STAGES = (3, 1, 4)  # that the head of a preset may see, the usual number first
PENALTIES = (1.0, 0.3, 3.0)  # the usual one first
MARGIN = 0.005  # of correlation, by which another choice must beat the usual one
TRIED_IMAGES = 48  # that an augmentation is tried on
HARMFUL_LOSS = (
    0.25  # the share of the probe's agreement with the labels, from which an augmentation that loses it harms
)
CLEAR = 2  # standard errors, from which a difference is not chance


@dataclass(frozen=True)
class Backbone:
    """A frozen `network` with the pools of each of the head's `forms`, of which the first is the usual one.

    If `has_free_head` is False, the head is not a new dense layer. Its one form is then what it already sees.
    """

    network: Network
    forms: Sequence[HeadForm]
    has_free_head: bool
    store: FeatureStore

    @classmethod
    def of(cls, given: Mapping[str, Any], start: Start, task: Task, train: Dataset, store: FeatureStore) -> "Backbone":
        """Return the starting model's backbone, sized and normalised for the training images.

        A head's "form" is how many of the last stages it sees, and whether by max pooling too. There is a choice only
        if the head is "free": a new dense layer that keeps no old weights. The network then gets the average and max
        pooling (`peaks`) of every form that is to be tried. `given` has the user's settings, `start.assumed` has those
        that the pretrained model implies, and `store` caches the features.
        """
        assert start.model
        normalize = given.get("normalize") or (
            start.assumed["normalize"].value if "normalize" in start.assumed else None
        )
        network = models.with_normalization(models.sized(start.model, train), normalize, train).network
        has_free_head = models.plan_head(start, task, train, given.get("new_head")).is_free
        most_stages = max(1, len(pooling.stage_ends(network.graph, network.shapes))) if has_free_head else 1
        forms = forms_to_try(given, most_stages)
        if has_free_head:
            deepest = max(form.stages for form in forms)
            network = Network(pooling.with_pools(network.graph, deepest, peaks=True))
        return cls(network, forms, has_free_head, store)

    def pool_names(self, form: HeadForm) -> tuple[str, ...]:
        """Return the names of the pooled feature vectors that a head on `form.stages` stages of the backbone takes."""
        return pooling.pool_names(self.network.graph, form.stages, form.max_pooling)

    def features(self, data: Dataset, forms: Sequence[HeadForm]) -> dict[HeadForm, list[np.ndarray]]:
        """Return, for each of those forms, an array of (images, features) from each of its pools.

        A form says which of the backbone's stages a head sees, and a pool is one stage's average or max pooling. Pools
        that several forms share are computed once.
        """
        names = tuple(sorted({name for form in forms for name in self.pool_names(form)}))
        arrays = dict(zip(names, models.features_of(self.network, names, data, self.store), strict=True))
        return {form: [arrays[name] for name in self.pool_names(form)] for form in forms}


def forms_to_try(given: Mapping[str, Any], most_stages: int) -> list[HeadForm]:
    """Return the forms of head that the user's settings leave open, with the usual one first.

    A form is how many of the backbone's last stages the head sees, up to `most_stages`, and whether by max pooling (the
    setting `peaks`) beside average pooling. Unless the user gives `stages`, each number in STAGES is tried if they ask
    for `peaks` or for a preset, which is a pretrained model under a short name such as "fast". Otherwise the head sees
    only the last stage, as in timm.
    """
    if given.get("stages", 1) > most_stages:
        raise ArgumentError(
            f"--stages can be at most {most_stages} here: it needs a new head, and the network's stages"
        )
    if "stages" in given:
        stage_counts = [given["stages"]]
    elif given.get("pretrained") in PRESETS or given.get("peaks"):
        stage_counts = [min(count, most_stages) for count in STAGES]
    else:
        stage_counts = [1]
    poolings = [given["peaks"]] if "peaks" in given else [False, True]
    # The last stage is never max-pooled, so a head that sees only that stage has no max pooling.
    forms = [HeadForm(count, max_pooling and count > 1) for count in stage_counts for max_pooling in poolings]
    return list(dict.fromkeys(forms))


class ProbeData:
    """A training split with its `targets` and `weights` for a ridge regression.

    Its rows have a fixed random `order`, with rare classes first, in which samples are taken from it.
    """

    def __init__(self, task: Task, train: Dataset) -> None:
        """Make each image's targets and weight for a ridge regression, and an order to sample the images in."""
        assert task.head.probe  # None in a task whose head is too deep for a ridge regression to stand in for
        self.data = train
        self.targets, self.weights = task.head.probe.targets(train)
        # A number for each image that seeds its random draws. A checksum does not depend on the order of the files.
        self.keys = np.arange(len(train)) if train.hashes is None else train.hashes
        # Each key is hashed to a uint64, and scaled to a fixed draw from [0, 1). Images of rare classes have larger
        # weights, so dividing by the weight tends to put them first.
        self.order = np.argsort(scrambled(self.keys, 0, 0) / 2.0**64 / self.weights, kind="stable")

    def ridge(self, rows: np.ndarray, features: list[np.ndarray], penalty: float = PENALTIES[0]) -> Ridge:
        """Return a cross-validated ridge regression on the training images at those `rows`.

        `features` has arrays of (rows, features) in the same order. Each image is predicted without its group, such as
        its near-duplicates. `penalty` is the strength of the L2 penalty.
        """
        return Ridge(features, self.targets[rows], self.weights[rows], self.data.group_keys[rows], penalty)


@dataclass(frozen=True)
class BestProbe:
    """The `form` and the `penalty` that did best, the `ridge` with them, and that form's `features` of every image."""

    form: HeadForm
    penalty: float
    ridge: Ridge
    features: list[np.ndarray]


def best_probe(backbone: Backbone, train: ProbeData) -> BestProbe:
    """Choose the head's form at the usual penalty, and then the penalty for that form.

    A form says which of the backbone's stages the head sees. Each candidate is a cross-validated ridge regression on
    the frozen features of at most MOST_ROWS images, and `penalty` is its L2 penalty.
    """
    features = backbone.features(train.data, backbone.forms)
    rows = train.order[:MOST_ROWS]

    def ridge_for(form: HeadForm, penalty: float) -> Ridge:
        return train.ridge(rows, [pool[rows] for pool in features[form]], penalty)

    best_form, ridge = best_of(ridge_for(form, PENALTIES[0]) for form in backbone.forms)
    form = backbone.forms[best_form]
    best_penalty, ridge = best_of([ridge, *(ridge_for(form, penalty) for penalty in PENALTIES[1:])])
    return BestProbe(form, PENALTIES[best_penalty], ridge, features[form])


def best_of(ridges: Iterable[Ridge]) -> tuple[int, Ridge]:
    """Return (index, ridge) for the ridge regression whose held-out predictions correlate best with the targets.

    The first is the usual choice, so it wins unless another leads it by MARGIN.
    """
    return max(enumerate(ridges), key=lambda pair: pair[1].correlation + (MARGIN if pair[0] == 0 else 0))


def flips_harm(backbone: Backbone, train: ProbeData, best: BestProbe) -> bool:
    """Return whether a linear probe on the backbone predicts the labels clearly worse from mirrored images."""
    return is_harmful(lambda image, key: image[..., ::-1], backbone, train, best)


def crops_harm(share: float, backbone: Backbone, train: ProbeData, best: BestProbe) -> bool:
    """Return whether a linear probe does clearly worse on random crops that keep at least `share` of the area."""
    return is_harmful(lambda image, key: Augment(crop=share)(image[None], key, layout="NCHW")[0], backbone, train, best)


def is_harmful(
    change: Callable[[np.ndarray, int], np.ndarray], backbone: Backbone, train: ProbeData, best: BestProbe
) -> bool:
    """Return whether an augmentation makes a linear probe predict a sample of the training labels clearly worse.

    The probe is the ridge regression in `best`, which predicts each image without having been fitted to it. Its
    "agreement" is the weighted dot product of a prediction and the centred target. A change harms if the agreement was
    clearly positive, and clearly falls, by more than the share HARMFUL_LOSS.

    `change` takes a CHW image, and a number that seeds anything random.
    """
    rows = train.order[:TRIED_IMAGES]
    changed = np.stack([change(train.data.read(row), int(train.keys[row])) for row in rows])
    features = backbone.features(Dataset(changed, np.zeros(len(changed))), [best.form])[best.form]
    ridge = best.ridge
    rows_in_ridge = np.arange(len(rows))  # it has the images in the same order
    before = ridge.agreement(ridge.predictions)[rows_in_ridge]
    lost = before - ridge.agreement(ridge.predict(features, rows_in_ridge), rows_in_ridge)
    return is_clearly_positive(before) and is_clearly_positive(lost) and lost.sum() > HARMFUL_LOSS * before.sum()


def is_clearly_positive(values: np.ndarray) -> bool:
    """Return whether the mean of the values lies above 0 by more than chance would explain."""
    return bool(values.mean() > CLEAR * values.std() / math.sqrt(len(values)))
