"""PyTorch's linear probe on a folder of photos, over a repository of timm's. Prints the accuracy.

It is tuned: channels last, fused AdamW, denormals flushed, and each image decoded once, on all the cores.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import timm
import torch
from PIL import Image
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2

BATCH = 32


def decoded(folder: Path, classes: list[str]) -> tuple[list[Image.Image], torch.Tensor]:
    files = [(file, label) for label, name in enumerate(classes) for file in sorted((folder / name).iterdir())]
    images = POOL.map(lambda item: Image.open(item[0]).convert("RGB"), files)
    return list(images), torch.tensor([label for _, label in files])


def batch(images: list[Image.Image], transform: v2.Transform) -> torch.Tensor:
    return torch.stack(list(POOL.map(transform, images))).contiguous(memory_format=torch.channels_last)


@torch.no_grad()
def features(images: list[Image.Image]) -> torch.Tensor:
    model.eval()
    chunks = (batch(images[start : start + BATCH], plain) for start in range(0, len(images), BATCH))
    return torch.cat([model.forward_head(model.forward_features(x), pre_logits=True) for x in chunks])


def descend(module: torch.nn.Module, rate: float, steps: int, batches: object) -> None:
    optimizer = torch.optim.AdamW(module.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, steps)
    module.train()
    for inputs, targets in batches:
        optimizer.zero_grad()
        cross_entropy(module(inputs), targets, label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()


if __name__ == "__main__":
    root, repository = Path(sys.argv[1]), sys.argv[2]
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    POOL = ThreadPoolExecutor(torch.get_num_threads())
    classes = sorted(path.name for path in (root / "train").iterdir())
    model = timm.create_model(repository.removeprefix("timm/"), pretrained=True, num_classes=len(classes))
    model.to(memory_format=torch.channels_last)
    config = timm.data.resolve_data_config({}, model=model)
    plain = timm.data.create_transform(**config)
    images, labels = decoded(root / "train", classes)
    descend(model.get_classifier(), 1e-2, 300, [(features(images), labels)] * 300)
    images, labels = decoded(root / "test", classes)
    print((model.get_classifier()(features(images)).argmax(1) == labels).float().mean().item())
