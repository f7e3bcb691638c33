"""Runs in the Python that has timm and torchvision, and writes their answers in the current folder."""

import json
import sys
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

TORCHVISION = {
    "mobilenetv2_100": "mobilenet_v2",
    "mobilenetv3_small_100": "mobilenet_v3_small",
    "mobilenetv3_large_100": "mobilenet_v3_large",
}


def normalized(x):
    return torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(x)


@torch.no_grad()
def random_models(*names):
    """Each with random gains and shifts, and statistics near those of its own activations."""
    np.save("x.npy", x := torch.rand(2, 3, 224, 224))
    for name in names:
        models = {"timm": timm.create_model(name, num_classes=7)}
        if TORCHVISION.get(name, name) in torchvision.models.list_models():
            models["torchvision"] = torchvision.models.get_model(TORCHVISION.get(name, name), num_classes=7)
        for library, model in models.items():
            for key, weight in model.named_parameters():
                if any(word in key for word in ("gamma", "layer_scale", "grn")):
                    weight.uniform_(0.1, 0.6)
            for norm in (layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
                norm.weight.uniform_(0.3, 0.9), norm.bias.normal_(0, 0.3)
                norm.momentum = 0.9
            model(normalized(x))
            save_file(model.state_dict(), f"{library}-{name}.safetensors")
            np.save(f"{library}-{name}.npy", model.eval()(normalized(x)))


def real_models(*repositories):
    for repository in repositories:
        model = timm.create_model(name := repository, pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_data_config({}, model=model))
        maps = model.forward_features(transform(Image.open("photo.jpg"))[None])
        pixels = torchvision.transforms.Compose(transform.transforms[:-1])(Image.open("photo.jpg"))[None]
        logits = model.forward_head(maps)
        (slopes,) = torch.autograd.grad(logits.max(), maps)
        cam = (maps * slopes.mean((2, 3), keepdim=True)).sum(1).relu().detach()
        features = model.forward_head(maps, pre_logits=True).detach()
        np.savez(f"{name}.npz", pixels=pixels, logits=logits.detach(), cam=cam / cam.max(), features=features)


@torch.no_grad()
def exported(*files):
    for file in files:
        config = json.loads(safe_open(file, "pt").metadata()["config.json"])
        model = timm.create_model(config["architecture"], num_classes=config["num_classes"])
        model.load_state_dict(load_file(file))
        np.save(Path(file).with_suffix(".npy"), model.eval()(normalized(torch.from_numpy(np.load("x.npy")))))


@torch.no_grad()
def saved_folder(mode, arguments):
    model = timm.create_model("efficientnet_b0", pretrained=True, **json.loads(arguments)).eval()
    model.pretrained_cfg |= {"crop_mode": mode, "crop_pct": 0.8}
    timm.models._hub.save_for_hf(model, "saved", model_args=json.loads(arguments), safe_serialization=True)
    model = timm.create_model("local-dir:saved", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config({}, model=model))
    pixels = torchvision.transforms.Compose(transform.transforms[:-1])(Image.open("photo.png"))[None]
    np.savez("saved.npz", pixels=pixels, logits=model(normalized(pixels)))


@torch.no_grad()
def pickled():
    model = timm.create_model("resnet18", pretrained=True).eval().to(memory_format=torch.channels_last)
    torch.save({"state_dict": torch.compile(model).state_dict(), "epoch": 3}, "checkpoint.pth")
    np.save("x.npy", x := torch.rand(2, 3, 224, 224))
    np.save("y.npy", model(normalized(x)))


torch.manual_seed(0)
globals()[sys.argv[1]](*sys.argv[2:])
