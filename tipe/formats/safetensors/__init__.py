"""Pretrained weights in and out, as timm and torchvision name them."""

CONFIG = "config.json"
