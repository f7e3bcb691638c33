"""tipe's default U-Net and recipe in tuned PyTorch, on grey images with masks of 0 and 255. Prints the mean IoU."""

import math
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.torch_nets import dice_cross_entropy, unet

PATCH, BATCH, RATE, WARMUP = 128, 16, 0.004, 0.2


def part(folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
    images, masks = (
        np.stack([Image.open(f) for f in sorted((folder / kind).iterdir())]) for kind in ("images", "masks")
    )
    return torch.from_numpy(images)[:, None] / 255, torch.from_numpy(masks > 127).long()


@torch.no_grad()
def miou(model: torch.nn.Module, images: torch.Tensor, masks: torch.Tensor) -> float:
    """On whole images, which is faster than on tiles."""
    found = torch.cat([model.eval()(image[None]).argmax(1) for image in images])
    return float(np.mean([((found == c) & (masks == c)).sum() / ((found == c) | (masks == c)).sum() for c in (0, 1)]))


def main(root: Path, epochs: int, seed: int, held_out: list[str]) -> float:
    torch.manual_seed(seed)
    torch.set_flush_denormal(True)
    (images, masks), random = part(root / "train"), np.random.default_rng(seed)
    is_held = torch.tensor([file.name in held_out for file in sorted((root / "train/images").iterdir())])
    checked, images, masks = (images[is_held], masks[is_held]), images[~is_held], masks[~is_held]
    count, side = masks.shape[:2]
    model = unet(1, 2).to(memory_format=torch.channels_last)
    for layer in list(model.modules())[:-1]:  # as tipe starts them, by He's rule
        if isinstance(layer, torch.nn.Conv2d | torch.nn.ConvTranspose2d):
            bound = math.sqrt(6 / (layer.in_channels * (9 if isinstance(layer, torch.nn.Conv2d) else 1)))
            torch.nn.init.uniform_(layer.weight, -bound, bound)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.01, fused=True)
    each = masks.numel() // PATCH**2 // BATCH
    rise, steps = WARMUP * epochs * each, epochs * each
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min((i + 1) / rise, (steps - i) / (steps - rise)))
    for _ in range(epochs):
        model.train()
        for _ in range(each):
            x, y = torch.empty(BATCH, 1, PATCH, PATCH), torch.empty(BATCH, PATCH, PATCH, dtype=torch.long)
            for i, row in enumerate(random.integers(count, size=BATCH)):
                top, left = (random.integers(side, size=2) - random.integers(PATCH, size=2)).clip(0, side - PATCH)
                flips = [-1] if random.random() < 0.5 else []
                x[i], y[i] = (a[row, ..., top : top + PATCH, left : left + PATCH].flip(flips) for a in (images, masks))
            optimizer.zero_grad()
            dice_cross_entropy(model(x.contiguous(memory_format=torch.channels_last)), y).backward()
            optimizer.step()
            schedule.step()
        print(f"validation mean IoU {miou(model, *checked):.4f}", file=sys.stderr)
    return miou(model, *part(root / "test"))


if __name__ == "__main__":
    print(main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:]))
