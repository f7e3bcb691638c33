"""`tipe.evaluate`: a model's figures on the images of a source that it has not seen."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tipe import formats
from tipe.data import Data, Dataset, legacy
from tipe.data.assembly import near
from tipe.data.loading import options_for, read
from tipe.errors import DataError, ResultWarning, one_of
from tipe.evaluation import Evaluation
from tipe.model import Model, feed_for
from tipe.network import CROSS_VALIDATED
from tipe.ops.loss import LOSSES
from tipe.readers.options import ReadOptions
from tipe.support.files import PathLike, as_path
from tipe.support.terminal import note
from tipe.workflows import audit

SPLITS = ("train", "validation", "test")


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
    split, part = unseen_part(data, model) if split is None else (split, getattr(data, one_of("split", split, SPLITS)))
    if part is None:
        raise DataError(f"the data has no {split} part of its own; history.csv has the figures of a run's")
    loss = LOSSES[one_of("loss", loss, LOSSES)]() if isinstance(loss, str) else loss
    feed, is_leaked = feed_for(model.network, part, loss), near(part, model.network.has_seen(part))
    if split == "test" and data.unsplit is None and model.network.knows(data.train):
        is_leaked |= audit.twins(data.train, part) >= 0
    if split != "train" and is_leaked.all():
        if figure := model.network.graph.metadata.get(CROSS_VALIDATED):
            raise DataError(
                f"the model was trained on all of these images, so they cannot test it. Its folds gave {figure}. "
                "Give it new images, or see how it fits these with --split train"
            )
        note("the model was trained on all of these images or on near-copies, so the figure is too high", ResultWarning)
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


def unseen_part(data: Data, model: Model) -> tuple[str, Dataset]:
    """A source without parts is all for testing, unless the model was trained on the rest of it."""
    if data.unsplit is None:
        return "test", data.test
    network, is_fair = model.network, ~near(data.unsplit, model.network.has_seen(data.unsplit))
    is_own = network.knows(data.train) and CROSS_VALIDATED not in network.graph.metadata
    if (is_own and not network.has_seen(data.test).any()) or legacy.is_held_out(data.test, network):
        note("the model was trained on this set, so only the fifth that was held out is used")
        return "test", data.test
    if is_fair.any() and not is_fair.all():
        note(f"{np.count_nonzero(~is_fair):,} images are left out: the model was trained on them, or on near-copies")
        return "test", data.unsplit.subset(is_fair)
    note("the set has no test part, so every image counts")
    return "all", data.unsplit
