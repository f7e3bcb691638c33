"""`tipe.evaluate`: a model's metrics on those images of a source that it has not seen."""

from dataclasses import replace
from typing import Any

import numpy as np

from tipe import formats
from tipe.data import Data, Dataset
from tipe.data.labels.guess import options_for
from tipe.data.loading import survey
from tipe.data.options import READ_SETTINGS, ReadOptions
from tipe.errors import DataError, ResultWarning, check_choice
from tipe.evaluation import Evaluation
from tipe.model import Model, feed_for
from tipe.ops.loss import LOSSES
from tipe.run import audit
from tipe.support.files import PathLike, as_path
from tipe.support.settings import given_settings, lists_settings
from tipe.support.terminal import note

SPLITS = ("train", "validation", "test", "all")
# The model decides the others.
EVALUATE_SETTINGS = {name: field for name, field in READ_SETTINGS.items() if name not in ("task", "channels", "resize")}


@lists_settings(EVALUATE_SETTINGS)
def evaluate(
    model: Model | PathLike,
    data: Any,
    *,
    split: str | None = None,
    loss: Any = None,
    plots: PathLike | None = None,
    **settings: Any,
) -> Evaluation:
    """Measure a model on labelled data, as `tipe eval` does. Images that it was trained on are left out.

    Args:
        model: A model, or its file.
        data: Anything that `tipe.data.load` takes or gives.
        split: "train", "validation", "test" or "all". The default is the test split; or, of a source without splits,
            every image that the model was not trained on.
        loss: The loss to report, or its name. The default is that of the task.
        plots: A folder to draw the task's chart and the worst mistakes in.
        settings: Those below, which say how to read the data.

    Returns:
        The task's metrics, the loss, and each image's prediction.

    Example:
        >>> result = tipe.evaluate(tipe.zoo.mlp(), "mnist-sample")
        >>> result.split, len(result.labels)
        ('test', 1000)
    """
    options = ReadOptions.of(given_settings(settings, EVALUATE_SETTINGS))
    model = as_model(model)
    folder = None if plots is None else as_path(plots)
    data = as_data(data, options, model)
    if split is None:
        split, images = unseen_split(data, model)
    else:
        images = named_split(data, check_choice("split", split, SPLITS))
    # Whether each image has a twin: a near-duplicate among the images that the model was trained on.
    has_twin = np.zeros(len(images), bool)
    if split != "train":
        images, has_twin = without_training_images(images, data, model)
    if has_twin.all():
        note(audit.ONLY_TWINS, ResultWarning)

    # A feed runs the network on the images, and `measure` gives each image's prediction and loss.
    feed = feed_for(
        model.network, images, LOSSES[check_choice("loss", loss, LOSSES)]() if isinstance(loss, str) else loss
    )
    result = replace(audit.evaluation_of(feed, feed.measure(range(len(images))), has_twin), split=split)
    for text in result.notes:
        note(text, ResultWarning)
    if folder:
        from tipe.plots import report  # matplotlib takes time to import

        note(f"wrote {' and '.join(report(result, images, folder, model=model))} in {folder}")
    return result


def as_model(model: Model | PathLike) -> Model:
    """Return the model, loading it if a path was given."""
    return model if isinstance(model, Model) else formats.load(model)


def as_data(data: object, options: ReadOptions, model: Model) -> Data:
    """Return `data` as a `Data`. A path, or anything else that `tipe.data.load` takes, is loaded first.

    Where the user's `options` are silent, it is read with the settings that the model's training data was read with.
    """
    return data if isinstance(data, Data) else survey(data, options_for(model.expectations, options)).decoded()


def named_split(data: Data, split: str) -> Dataset:
    """Return the split that the user named, or refuse one that the data lacks."""
    # `unsplit` has all the images, but only of a source that came without splits.
    if split == "all" and not data.unsplit:
        raise DataError("the data has splits of its own, so --split is train, validation or test")
    if split not in data.parts:
        raise DataError(f"the data has no {split} split of its own; history.csv has the metrics of a run's")
    return data.parts[split]


def without_training_images(images: Dataset, data: Data, model: Model) -> tuple[Dataset, np.ndarray]:
    """Return the `images` that can test a model, and for each, whether a training image is its near-duplicate.

    An image cannot test the model if the model was trained on it, or if tipe predicted its label. The model's training
    images are looked for in `data`, the data set that the `images` come from.

    Raises:
        DataError: No image is left to test on.
    """
    network = model.network
    trained_on: Dataset | None = None  # the images in the data that the model was trained on, as far as is known
    # A model keeps checksums of its training images. `unsplit` is all of a source that came without splits.
    if data.unsplit:
        trained_on = data.unsplit.subset(network.has_seen(data.unsplit))
    elif network.was_trained_on_set(data.train) or network.trained_on.is_unknown:
        trained_on = data.train
    is_seen = audit.is_trained_on(images, network, trained_on)
    if is_seen.all():
        raise trained_on_all(model)
    scored = audit.scorable(images, is_seen)
    # All that was left had labels that tipe itself predicted.
    if not len(scored):
        raise DataError(audit.ONLY_PREDICTIONS)
    # `twins` gives the row of each image's near-duplicate, or -1.
    return scored, audit.twins(trained_on, scored) >= 0 if trained_on else np.zeros(len(scored), bool)


def trained_on_all(model: Model) -> DataError:
    """Return the error for data that has no image which the model has not seen."""
    # The card is the model's saved metadata. This field has the metrics of its cross-validation as text, or None.
    folds = model.network.graph.card.cross_validated
    return DataError(
        "the model was trained on all of these images, or on near-duplicates, so they cannot test it. "
        + (f"Its folds gave {folds}. " if folds else "")
        + "Give it new images, or see how it fits these with --split train"
    )


def unseen_split(data: Data, model: Model) -> tuple[str, Dataset]:
    """Return the name and the images of the split to evaluate on by default.

    That is the test split. If the data came without splits, `data.unsplit` has all its images, and those that the model
    was not trained on are used.
    """
    network = model.network
    unsplit = data.unsplit
    if unsplit is None:
        return "test", data.test
    # A model keeps checksums of its training images, though the list may be incomplete. An image also counts as seen if
    # one of its group, such as a near-duplicate, was.
    is_unseen = ~unsplit.in_group_with(network.may_have_seen(unsplit))
    if not is_unseen.any() and not network.trained_on.is_complete:
        raise DataError(
            "this model file does not say which images it was trained on, and the data has no test split. Evaluate "
            "the run's best.tipe, which does; or give --split all, if the model was trained on none of these images"
        )
    if not is_unseen.any():
        raise trained_on_all(model)
    # `data.test` is the fifth that tipe holds out of such a source. A cross-validated model was trained on that too.
    is_held_out = np.isin(unsplit.source_rows, data.test.source_rows)
    was_trained_on_the_rest = network.was_trained_on_set(data.train) and not network.graph.card.cross_validated
    if was_trained_on_the_rest and is_held_out.any() and is_unseen[is_held_out].all():
        note("the model was trained on this set, so only the fifth that was held out is used")
        return "test", data.test
    if not is_unseen.all():
        count = np.count_nonzero(~is_unseen)
        note(f"{count:,} images are left out: the model may have been trained on them, or on near-duplicates")
        return "test", unsplit.subset(is_unseen)
    note("the set has no test split, so every image counts")
    return "all", unsplit
