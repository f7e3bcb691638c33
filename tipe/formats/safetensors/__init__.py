"""Reads and writes pretrained weights as .safetensors files, under the names that timm and torchvision give them."""

CONFIG = "config.json"  # the name of timm's config file, and the metadata key under which tipe embeds one
