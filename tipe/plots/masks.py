"""Pictures of masks, laid over what they mark."""

import os
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tipe.dataset import Dataset, as_dataset
from tipe.dataset.arrays import IGNORED
from tipe.dataset.scenes import Scenes, as_scenes, copied
from tipe.errors import ArgumentError
from tipe.evaluation import Evaluation, show_metrics
from tipe.model import Model
from tipe.model.patches import Patches, mask_numbering
from tipe.plots.canvas import drawing, gallery, short
from tipe.readers.overlays import colours, tinted
from tipe.support.files import PathLike
from tipe.support.native import Clock
from tipe.tasks.segment import Segment, SegmentEvaluation

SHOWN, SIDE, PREVIEWED_SIDE = 4, 768, 128  # pictures, and the pixels of their middles; those of a previewed patch
MOST_NAMED = 16


def overlays(
    evaluation: Evaluation, data: Dataset | tuple[Any, Any], model: Model, path: PathLike | None = None
) -> Figure:
    """The pictures that a model segments worst: with their own masks, with the model's, and where the two differ."""
    if not (isinstance(evaluation, SegmentEvaluation) and isinstance(model, Model)):
        raise ArgumentError(f"expected a model that segments and its evaluation, found {evaluation!r:.80}")
    task, worst = Segment(model._graph, model._engine.shapes), evaluation.mistakes(SHOWN)
    scenes, palette = as_scenes(as_dataset(data, "the data"), task.count), colours(task.names)
    if len(scenes) != len(evaluation.labels):
        raise ArgumentError(f"the evaluation is of {len(evaluation.labels):,} images, but the data has {len(scenes):,}")
    with drawing(
        path, f"The hardest pictures: {show_metrics(evaluation.metrics)}", 10, 1.1 + 3.3 * len(worst)
    ) as figure:
        grid = figure.subplots(len(worst), 3, squeeze=False)
        figure.subplots_adjust(0.01, 0.45 / figure.get_figheight(), 0.99, 1 - 0.7 / figure.get_figheight(), 0.02, 0.1)
        for row, mistake in zip(grid, worst, strict=True):
            scene = scenes.scenes[mistake["index"]].middle(SIDE)
            picture, truth = copied(scene.picture), mask_numbering(scenes, task)[scene.mask]
            found = model.segment(picture)
            wrong = ((found != truth) & (truth != IGNORED)).astype(np.uint8)
            panels = {
                f"{short(os.path.basename(str(mistake.get('file', mistake['index']))), 30)}: its mask": tinted(
                    picture, truth, palette
                ),
                f"the model's: {show_metrics({'miou': mistake['miou']})}": tinted(picture, found, palette),
                "where they differ": tinted(picture, wrong, np.array([(0, 0, 0), (255, 0, 0)], np.uint8)),
            }
            for axes, (title, pixels) in zip(row, panels.items(), strict=True):
                axes.imshow(pixels)
                axes.set_title(title, fontsize=9)
                axes.set_axis_off()
        keys = [Patch(color=colour / 255) for colour in palette[1:MOST_NAMED]]
        figure.legend(keys, list(map(short, task.names[1:MOST_NAMED])), loc="lower center", ncols=8, frameon=False)
    return figure


def patch_preview(data: Scenes, path: PathLike | None, augment: Any) -> Figure:
    pictures, masks = Patches(data, tuple(min(PREVIEWED_SIDE, side) for side in data.shape[1:])).batch(0, range(16))
    if hasattr(augment, "_change_with_masks"):
        pictures, masks = augment._change_with_masks(pictures, masks.astype(np.float32), Clock())
    palette = colours(data.classes or ())
    shown = [
        tinted(picture, marks.astype(np.uint8), palette).transpose(2, 0, 1) / 255
        for picture, mask in zip(pictures, masks, strict=True)
        for marks in (np.zeros_like(mask), mask)
    ]
    return gallery(path, "Training patches, and the same under their masks", shown, [])
