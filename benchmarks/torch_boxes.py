"""The detector's loss in PyTorch. Its targets are assigned beforehand, and not timed, though tipe's are."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.nets import KINDS
from tipe.tasks.detect.head import STRIDE
from tipe.tasks.detect.loss import BOX_WEIGHT, SPREAD


def with_targets(images: np.ndarray, boxes: np.ndarray) -> tuple[Tensor, tuple[Tensor, ...]]:
    left, top, right, bottom = torch.from_numpy(boxes[..., :4, None, None] / STRIDE).unbind(2)
    y, x = torch.meshgrid(*(torch.arange(side // STRIDE) + 0.5 for side in images.shape[2:]), indexing="ij")
    across, down = ((side * SPREAD).clamp(0.4) for side in (right - left, bottom - top))
    middles = [((low + high) / 2).floor() + 0.5 for low, high in [(left, right), (top, bottom)]]
    heats = torch.exp(-(((x - middles[0]) / across) ** 2 + ((y - middles[1]) / down) ** 2) / 2)
    kinds = torch.from_numpy(boxes[..., 4, None, None])
    goals = torch.stack([(heats * (kinds == kind)).amax(1) for kind in range(KINDS)], 1)
    best, owner = heats.max(1, keepdim=True)
    sides = torch.cat([side.gather(1, owner) for side in (x - left, y - top, right - x, bottom - y)], 1)
    weights = (heats / (2 * torch.pi * across * down)).gather(1, owner) * (best > 0.05) * BOX_WEIGHT
    return torch.from_numpy(images), (goals, sides.clamp(0.01), weights[:, 0], torch.tensor(kinds.numel()))


def loss(outputs: tuple[Tensor, Tensor], targets: tuple[Tensor, ...]) -> Tensor:
    (heat, logs), (goals, theirs, weights, count) = outputs, targets
    logits, ours = torch.where(goals == 1, -heat, heat), logs.exp()
    focal = torch.where(goals == 1, 1, (1 - goals) ** 4) * logits.sigmoid() ** 2 * functional.softplus(logits)

    def area(sides: Tensor) -> Tensor:
        return (sides[:, 0] + sides[:, 2]) * (sides[:, 1] + sides[:, 3])

    shared, hull = area(torch.minimum(ours, theirs)), area(torch.maximum(ours, theirs))
    both = area(ours) + area(theirs) - shared
    return (focal.sum() + (weights * (2 - shared / both - both / hull)).sum()) / count
