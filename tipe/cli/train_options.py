"""The command line's form of each field of a `Recipe`."""

import argparse
from typing import Any

import tipe
from tipe.cli import options
from tipe.run.config import CHOICES, flag
from tipe.run.defaults import EPOCHS, MOST_EPOCHS, SMALL_SET
from tipe.zoo.hub import DEFAULT


def weights(text: str) -> str | list[float]:
    return text if text in ("balanced", "none") else options.numbers(text)


COUNT, NUMBER = {"type": int, "metavar": "N"}, {"type": float, "metavar": "X"}
SWITCH, CHOICE = {"action": "store_const", "const": True}, dict[str, Any]()

# By heading: each setting's help, and how it is parsed. The parser leaves it at None, so that --resume can tell
# which were given.
SETTINGS: dict[str, dict[str, tuple[str, dict[str, Any]]]] = {
    "data": {
        "data": (f"{options.DATA_HELP} (default: mnist-sample; for train.py, datasets/mnist)", {"metavar": "D"}),
        "validation": ("the share held out to choose the best epoch, if the data has no such part", NUMBER),
        "teacher": ("a trained model, whose answers are learned beside the labels", {"metavar": "MODEL"}),
        "unlabelled": ("a folder of more pictures, for the teacher to answer for", {"metavar": "DIR"}),
        "folds": (
            "cross-validate in K folds, and then learn from everything; 0 holds a fifth out (default: 5 where only "
            "the head of best, fast or small learns, and the data has no test part)",
            {"type": int, "metavar": "K"},
        ),
        **options.READING,
    },
    "model": {
        "model": (
            f"{', '.join(tipe.zoo.NAMES)}, or a model file to fine-tune "
            "(default: lenet5 for grey images of 12 to 32 pixels, else resnet20; unet to segment)",
            {"metavar": "NAME|FILE"},
        ),
        "pretrained": (
            "start from pretrained weights: best, fast or small; or a Hugging Face repository of timm's, a folder or "
            f"a .safetensors file; alone, it means {DEFAULT}. The defaults then become those of fine-tuning",
            {"nargs": "?", "const": DEFAULT, "metavar": "SOURCE"},
        ),
        "input_shape": (
            "one sample's shape, if an ONNX file leaves it open",
            {"type": options.sizes, "metavar": "C,H,W"},
        ),
        "normalize": ("put a layer in front with the data's or ImageNet's mean and deviation", CHOICE),
        "dropout": ("before a zoo model's last layer (default: 0.5 for alexnet and vgg16, else 0)", NUMBER),
        "new_head": ("give a model file a new last layer even if it has as many classes as the data", SWITCH),
        "stages": (
            "how many of the backbone's stages a new head sees (default: chosen for the three words, else 1)",
            COUNT,
        ),
        "peaks": (
            "whether it sees the earlier stages' peaks, beside their means",
            {"action": argparse.BooleanOptionalAction},
        ),
        "freeze": (
            "keep these layers fixed: names, prefixes or globs; alone, all but the head",
            {"nargs": "*", "metavar": "LAYER"},
        ),
    },
    "training": {
        "epochs": (f"in total (default: {EPOCHS}, or up to {MOST_EPOCHS} for a small set)", COUNT),
        "batch_size": (f"(default: 64, or 16 for under {SMALL_SET} images)", COUNT),
        "seed": ("of the first weights, shuffling, dropout and augmentation", COUNT),
        "precision": ("bf16 trains large networks faster, on a processor with AVX-512's bfloat16", CHOICE),
        "patience": ("stop after this many epochs without a better validation result", COUNT),
        "loss": (
            "what to minimise (default: cross-entropy to classify, bce for multilabel, mse to regress, "
            "dice to segment)",
            CHOICE,
        ),
        "label_smoothing": ("for cross-entropy", NUMBER),
        "class_weights": (
            "for cross-entropy: how much each class's images count, `balanced` or `none`",
            {"type": weights, "metavar": "W,W,..."},
        ),
    },
    "optimiser": {
        "optimizer": ("the update rule", CHOICE),
        "lr": (
            "the peak learning rate (default: 0.004, or 0.05 with sgd; 0.0003 or 0.005 for alexnet, vgg16 "
            "and a large model file. Fine-tuning chooses a rate for each layer)",
            NUMBER,
        ),
        "weight_decay": ("(default: 0.01 with adamw, else 0)", NUMBER),
        "betas": ("for adam and adamw", {"type": options.numbers, "metavar": "B1,B2"}),
        "eps": ("for adam and adamw", NUMBER),
        "momentum": ("for sgd", NUMBER),
        "nesterov": ("for sgd: Nesterov's momentum", SWITCH),
        "clip_norm": (
            "the greatest length of the gradient (default: 1 for a new model with balanced class weights)",
            NUMBER,
        ),
        "schedule": ("how the rate falls after the warm-up", CHOICE),
        "warmup": ("the share of the steps over which the rate rises", NUMBER),
        "milestones": (
            "for the step schedule: where the rate drops, as shares of the run",
            {"type": options.numbers, "metavar": "X,X"},
        ),
        "gamma": ("for the step schedule: the factor at each milestone", NUMBER),
    },
    "augmentation": {
        "shift": ("by up to this many pixels (default: 1, or 0 to regress or if the model takes no images)", COUNT),
        "flip": (
            "mirror half of the images (default: only when fine-tuning or segmenting)",
            {"action": argparse.BooleanOptionalAction},
        ),
        "crop": (
            "keep a random part, of at least this share of the area (default: 0.5 when fine-tuning, else 1)",
            NUMBER,
        ),
        "views": ("how many fixed versions of each image the frozen layers, or the teacher, are run on", COUNT),
        "average_flips": (
            "with --flip: the tested and exported model averages each image and its mirror image",
            SWITCH,
        ),
        "rotate": ("by up to this many degrees", NUMBER),
        "scale": ("zoom by up to this fraction", NUMBER),
        "erase": ("the chance of a blank rectangle", NUMBER),
        "fill": ("what a shift or turn brings in: the border repeated, black, or black only on black", CHOICE),
    },
}


def add_settings(parser: argparse.ArgumentParser) -> None:
    defaults = tipe.Recipe()
    for heading, settings in SETTINGS.items():
        section = parser.add_argument_group(heading)
        for name, (text, how) in settings.items():
            default = getattr(defaults, name)
            if default is not None:
                text += f" (default: {','.join(map(str, default)) if isinstance(default, tuple) else default})"
            section.add_argument(flag(name), help=text, **({"choices": CHOICES[name]} if how is CHOICE else how))


def given(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that are on the command line."""
    found = {name: getattr(args, name) for settings in SETTINGS.values() for name in settings}
    return {name: value for name, value in found.items() if value is not None}
