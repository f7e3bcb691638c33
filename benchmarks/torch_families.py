"""Runs in the Python that has timm and torchvision: one small member of each CNN family, from both ONNX exporters."""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision

TIMM = """
    convmixer_768_32 convnext_atto convnextv2_atto cspresnet50 densenet121 dla46_c dpn68 efficientnet_b0
    efficientnetv2_s ese_vovnet19b_dw fasternet_t0 focalnet_tiny_srf gernet_s ghostnet_050 hardcorenas_a hgnetv2_b0
    hrnet_w18_small inception_next_atto inception_resnet_v2 inception_v3 inception_v4 legacy_seresnet18
    legacy_xception mambaout_femto mixnet_s mobilenetv2_050 mobilenetv3_small_050 mobilenetv4_conv_small_050
    mobileone_s0 nasnetalarge nf_regnet_b0 nfnet_l0 pnasnet5large poolformer_s12 rdnet_tiny regnety_002 repghostnet_050
    repvgg_a0 repvit_m0_9 res2net50_48w_2s resnest14d resnet18 resnetv2_50d_gn resnetv2_50x1_bit rexnet_100 selecsls42
    skresnet18 starnet_s050 tf_efficientnet_lite0 tresnet_m vgg11_bn xception41
"""
TORCHVISION = """
    alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3 mnasnet0_5 mobilenet_v2
    mobilenet_v3_small regnet_x_400mf resnet18 resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 vgg11
    deeplabv3_mobilenet_v3_large fcn_resnet50 lraspp_mobilenet_v3_large
"""
NAMES = [f"timm-{name}" for name in TIMM.split()] + [f"torchvision-{name}" for name in TORCHVISION.split()]
SIDE, CLASSES = 128, 5


def made(name: str) -> torch.nn.Module:
    library, _, member = name.partition("-")
    if library == "timm":
        return timm.create_model(member, num_classes=CLASSES)
    if member in torchvision.models.list_models(torchvision.models.segmentation):
        return torchvision.models.get_model(member, num_classes=CLASSES, weights_backbone=None)
    plain = {"aux_logits": False, "init_weights": False} if member in ("googlenet", "inception_v3") else {}
    return torchvision.models.get_model(member, num_classes=CLASSES, **plain)


@torch.no_grad()
def export(name: str, folder: Path) -> None:
    """With gains and shifts that are not those of a new network, and statistics near those of its activations."""
    torch.manual_seed(0)
    side = 224 if "vgg" in name or "alexnet" in name else SIDE  # their dense layers are made for that size
    model, x = made(name), torch.rand(8, 3, side, side)
    for vector in (tensor for tensor in model.parameters() if tensor.squeeze().ndim == 1):
        vector += torch.rand_like(vector) * 0.2
    for norm in (layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
        norm.momentum = 0.9
    model(x)
    y = model.eval()(x[:3])
    for exporter in ("torchscript", "dynamo"):
        try:
            path = folder / f"{name}.{exporter}.onnx"
            torch.onnx.export(model, (x[:1],), path, dynamo=exporter == "dynamo", verbose=False, external_data=False)
        except Exception as error:
            print(f"PyTorch cannot export {name} with {exporter}: {str(error)[:200]}", file=sys.stderr)
    np.savez(folder / f"{name}.npz", x=x[:3], y=y["out"] if isinstance(y, dict) else y)


if __name__ == "__main__":
    for name in sys.argv[2:] or NAMES:
        if not Path(sys.argv[1], f"{name}.npz").exists():
            export(name, Path(sys.argv[1]))
