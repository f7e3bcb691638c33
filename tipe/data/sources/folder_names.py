"""What the name of a folder says about the files in it: their split, and their role.

A folder's *role* is its name without any split, in lower case. It is "images" for train_images, and "" for val.
"""

import functools
import re

from tipe.data.raw import SPLIT_NAMES, split_named

IMAGE_ROLE = re.compile("(?:images?|imgs?)(?:_png|_jpg)?|pictures?|photos?|jpegimages")
LABEL_ROLE = re.compile("masks?(?:_png)?|labels?|annot(ations?)?|anns?|gt|ground_?truth|segmentationclass(png)?")
ANY_SPLIT = "|".join(sorted(SPLIT_NAMES, key=len, reverse=True))


@functools.lru_cache(maxsize=4096)
def spelled_out(name: str) -> str:
    """Return a name in lower case, with any split as a word of its own.

    That covers COCO's train2017 and minival, CamVid's trainannot, nnU-Net's imagesTr and imagesTs, and names such as
    trainval, test1, testA and TestDataset.
    """
    name = re.sub(r"(?<![a-z])train[-_]?val(?![a-z])", "train", name.lower())
    name = re.sub(rf"^({ANY_SPLIT})(\d\d?|[ab]|set|data|dataset)(?=$|\.)", r"\1", name)
    name = re.sub(rf"(?<![a-z])(?:mini)?({ANY_SPLIT})(\d{{4}}(?!\d))?(?![a-z])", r"\1", name)
    name = re.sub(rf"^({ANY_SPLIT})(?=({IMAGE_ROLE.pattern}|{LABEL_ROLE.pattern})($|\.))", r"\1_", name)
    if match := re.fullmatch("(images|labels)(tr|ts)", name):
        return f"{match[1]}_{'train' if match[2] == 'tr' else 'test'}"
    return name


@functools.lru_cache(maxsize=4096)
def split_in(name: str) -> str | None:
    """Return the split that a file or a folder is named for, or None."""
    return split_named(spelled_out(name))


@functools.lru_cache(maxsize=4096)
def role_of(name: str) -> str:
    """Return a folder's name without any split, in lower case."""
    if not split_in(name):
        return name.lower()
    return "_".join(word for word in re.findall(r"[^\W_]+", spelled_out(name)) if word not in SPLIT_NAMES)


@functools.lru_cache(maxsize=4096)
def is_role_name(name: str) -> bool:
    """Return whether a folder is named for holding images or labels, as images/ and train_masks/ are."""
    return bool(IMAGE_ROLE.fullmatch(role_of(name)) or LABEL_ROLE.fullmatch(role_of(name)))
