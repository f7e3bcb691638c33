"""Pictures of masks, laid over what they mark."""

import os
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tipe.augment import Augment, Warp
from tipe.data.dataset import Dataset
from tipe.data.labels.masks.dataset import IGNORED, MaskedImages
from tipe.errors import ArgumentError
from tipe.evaluation import Evaluation, show_metrics
from tipe.support.canvas import drawing, short
from tipe.support.files import PathLike
from tipe.support.memory import copied
from tipe.support.native import Clock
from tipe.tasks.base import Task
from tipe.tasks.segment.feed import MaskFeed, move_masks
from tipe.tasks.segment.overlays import colours, tinted
from tipe.tasks.segment.patches import Patches
from tipe.tasks.segment.tiling import mask_of

SHOWN, SIDE, PREVIEWED_SIDE = 4, 768, 128  # pictures, and the pixels of their middles; those of a previewed patch
MOST_NAMED = 16


def overlays(evaluation: Evaluation, data: Dataset, task: Task, path: PathLike | None) -> Figure:
    feed, worst = MaskFeed(task, data, task.default_loss()), evaluation.mistakes(SHOWN)
    items, palette = feed.data, colours(task.names)
    if len(items) != len(evaluation.labels):
        raise ArgumentError(f"the evaluation is of {len(evaluation.labels):,} images, but the data has {len(items):,}")
    with drawing(
        path, f"The hardest pictures: {show_metrics(evaluation.metrics)}", 10, 1.1 + 3.3 * len(worst)
    ) as figure:
        grid = figure.subplots(len(worst), 3, squeeze=False)
        figure.subplots_adjust(0.01, 0.45 / figure.get_figheight(), 0.99, 1 - 0.7 / figure.get_figheight(), 0.02, 0.1)
        for row, mistake in zip(grid, worst, strict=True):
            scene = items.items[mistake["index"]].middle(SIDE)
            picture, truth = copied(scene.picture), feed.numbers[scene.mask]
            found = mask_of(task.network, picture)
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


def previewed_patches(data: MaskedImages, augment: Any) -> list[np.ndarray]:
    pictures, masks = Patches(data, tuple(min(PREVIEWED_SIDE, side) for side in data.shape[1:])).batch(0, range(16))
    if isinstance(augment, Augment):
        warp = Warp(augment, Clock())
        pictures, masks = warp.images(pictures), move_masks(masks.astype(np.float32), masks.shape[1:], warp)
    palette = colours(data.classes or ())
    return [
        tinted(picture, marks.astype(np.uint8), palette).transpose(2, 0, 1) / 255
        for picture, mask in zip(pictures, masks, strict=True)
        for marks in (np.zeros_like(mask), mask)
    ]
