"""`tipe.evaluate`: a model's figures on the images of a source that it has not seen."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tipe import formats
from tipe.data import Data, Dataset
from tipe.data.loading import options_for, read
from tipe.data.options import ReadOptions
from tipe.data.splits import near
from tipe.errors import DataError, ResultWarning, one_of
from tipe.evaluation import Evaluation
from tipe.model import Model, feed_for
from tipe.ops.loss import LOSSES
from tipe.run import audit
from tipe.support.files import PathLike, as_path
from tipe.support.terminal import note

SPLITS = ("train", "validation", "test", "all")
ONLY_PREDICTIONS = (
    "the labels are tipe's own predictions, which nobody has corrected, so they cannot test a model. Check them in an "
    "annotation tool, and save each one there"
)


def evaluate(
    model: Model | PathLike,
    data: Any,
    *,
    split: str | None = None,
    loss: Any = None,
    image_size: int | Sequence[int] | None = None,
    layout: str | None = None,
    plots: PathLike | None = None,
    target: str | Sequence[str] | None = None,
    group: str | None = None,
    skip_unreadable: bool = False,
    ignore: int | str | None = None,
    orientation: str | None = None,
) -> Evaluation:
    """Measure a model as `tipe eval` does. `data` is anything that `tipe.data.load` takes or gives.

    `split` defaults to the test part, or to all of a source without parts unless the model was trained on it.
    The task's pictures go to the folder `plots`.
    """
    options = ReadOptions.among(locals())
    model, folder = as_model(model), None if plots is None else as_path(plots)
    data = as_data(data, options, model)
    if split is None:
        split, part = unseen_part(data, model)
    else:
        part = named_part(data, one_of("split", split, SPLITS))
    is_own_set = data.unsplit is None and (model.network.knows(data.train) or model.network.trained_on.is_unknown)
    is_leaked = np.zeros(len(part), bool)
    if split != "train":
        part = without_training_images(part, model, data.train if is_own_set else None)
        seen = data.unsplit.subset(model.network.has_seen(data.unsplit)) if data.unsplit else data.train
        is_leaked = (audit.twins(seen, part) >= 0) & bool(data.unsplit or is_own_set)
    loss = LOSSES[one_of("loss", loss, LOSSES)]() if isinstance(loss, str) else loss
    feed = feed_for(model.network, part, loss)
    if is_leaked.all():
        note("every one of these images has a near-copy in training, so the figure is too high", ResultWarning)
    result = replace(audit.evaluation_of(feed, feed.measure(range(len(part))), is_leaked), split=split)
    for text in result.notes:
        note(text, ResultWarning)
    if folder:
        from tipe.plots import report

        note(f"wrote {' and '.join(report(result, part, folder, model=model))} in {folder}")
    return result


def as_model(model: Model | PathLike) -> Model:
    return model if isinstance(model, Model) else formats.load(model)


def as_data(data: Any, options: ReadOptions, model: Model) -> Data:
    return data if isinstance(data, Data) else read(data, options_for(model.network, options), model.network)


def named_part(data: Data, split: str) -> Dataset:
    if split == "all" and not data.unsplit:
        raise DataError("the data has splits of its own, so --split is train, validation or test")
    if split not in data.parts:
        raise DataError(f"the data has no {split} part of its own; history.csv has the figures of a run's")
    return data.parts[split]


def without_training_images(data: Dataset, model: Model, train: Dataset | None) -> Dataset:
    """Return the images that can test a model, or refuse the data if there are none."""
    is_seen = audit.is_trained_on(data, model.network, train)
    if is_seen.all():
        raise trained_on_all(model)
    rest = audit.scorable(data, is_seen)
    if not len(rest):
        raise DataError(ONLY_PREDICTIONS)
    return rest


def trained_on_all(model: Model) -> DataError:
    folds = model.network.graph.card.cross_validated
    return DataError(
        "the model was trained on all of these images, or on near-duplicates, so they cannot test it. "
        + (f"Its folds gave {folds}. " if folds else "")
        + "Give it new images, or see how it fits these with --split train"
    )


def unseen_part(data: Data, model: Model) -> tuple[str, Dataset]:
    """A source without parts is all for testing, unless the model was trained on the rest of it."""
    network, whole = model.network, data.unsplit
    if whole is None:
        return "test", data.test
    is_fair = ~near(whole, network.may_have_seen(whole))
    if not is_fair.any() and not network.trained_on.is_complete:
        raise DataError(
            "this model file does not say which images it was trained on, and the data has no test split. Evaluate "
            "the run's best.tipe, which does; or give --split all, if the model was trained on none of these images"
        )
    if not is_fair.any():
        raise trained_on_all(model)
    is_held_out = np.isin(whole.source_rows, data.test.source_rows)
    is_own = network.knows(data.train) and not network.graph.card.cross_validated
    if is_own and is_held_out.any() and is_fair[is_held_out].all():
        note("the model was trained on this set, so only the fifth that was held out is used")
        return "test", data.test
    if not is_fair.all():
        note(
            f"{np.count_nonzero(~is_fair):,} images are left out: the model may have been trained on them, "
            "or on near-copies"
        )
        return "test", whole.subset(is_fair)
    note("the set has no test part, so every image counts")
    return "all", whole
