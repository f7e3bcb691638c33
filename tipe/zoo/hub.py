"""Loading pretrained models from Hugging Face, a folder or a file.

A *preset* is one of the names "best", "fast" and "small", each of which stands for a timm backbone and an image size.
"""

import re
from pathlib import Path
from typing import NamedTuple

from tipe.errors import FileError, FormatError, TipeError
from tipe.formats import FROM_PICKLE, load
from tipe.formats.safetensors import CONFIG
from tipe.formats.safetensors.architectures import ARCHITECTURES
from tipe.formats.safetensors.config import parsed
from tipe.model import Model
from tipe.support.files import PathLike, as_path
from tipe.support.text import listed

DEFAULT_PRESET = "fast"  # the preset that is used if none is named
EXAMPLE_REPOSITORY = "timm/resnet18.a1_in1k"
WEIGHTS = "model.safetensors"  # the weights file in each of timm's repositories
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
MODEL_SUFFIXES = (".safetensors", ".onnx", ".tipe", *PICKLE_SUFFIXES)

# Matches [hf-hub:][OWNER/]NAME[@REVISION]. The group "owner" includes its slash.
REPOSITORY_PATTERN = re.compile(r"(hf[-_]hub:)?(?P<owner>\w[\w.-]*/)?(?P<name>[\w.-]+)(@(?P<revision>[\w./-]+))?")


class Preset(NamedTuple):
    """A pretrained backbone, and how tipe uses it. docs/pretrained.md has the measurements behind the choices.

    Attributes:
        repository: The backbone's Hugging Face repository.
        side: The height and width of its input, in pixels.
        frozen_side: The same under `--freeze`.
        may_tune: Whether a run also fine-tunes the backbone, if training only the head leaves much to gain.
    """

    repository: str
    side: int
    frozen_side: int
    may_tune: bool

    def model(self, is_frozen: bool = False) -> Model:
        """Load the backbone, downloading it if it is not cached, for images of `side` or `frozen_side` pixels.

        `is_frozen` chooses `frozen_side`, the image size for a run that freezes the backbone (`--freeze`).
        """
        weights = download(self.repository, revision=None)
        side = self.frozen_side if is_frozen else self.side
        return load(weights).with_image_size(side)


PRESETS = {
    "best": Preset("timm/convnext_tiny.fb_in22k", side=224, frozen_side=160, may_tune=True),
    "fast": Preset("timm/efficientnet_b0.ra_in1k", side=224, frozen_side=224, may_tune=False),
    "small": Preset("timm/mobilenetv3_small_100.lamb_in1k", side=224, frozen_side=224, may_tune=True),
}


def pretrained(source: PathLike = DEFAULT_PRESET) -> Model:
    """Load a model with pretrained weights.

    The model takes RGB values from 0 to 1, and carries its own image size, crop and normalisation. To train it on
    your classes, start from `pretrained("fast").with_head(classes)`. The network is used only to download a
    repository that is not yet in Hugging Face's cache.

    Args:
        source: One of the following. A file or folder that exists wins over a preset or repository of the same name.

            - A preset: "best" (ConvNeXt-Tiny), "fast" (EfficientNet-B0) or "small" (MobileNetV3-Small).
            - A Hugging Face repository in timm's format, such as "timm/resnet18.a1_in1k". "timm/" may be left out,
              "hf-hub:" may go before it, and "@REVISION" after it.
            - A folder that holds a .safetensors file.
            - A model file that `tipe.load` reads.

    Returns:
        The model, with the head that it was trained with.

    Raises:
        FileError: The source does not exist, or cannot be downloaded.
        FormatError: The weights are a pickle, which tipe never opens, or are of an unsupported architecture.
    """
    path = as_path(source)
    if source in PRESETS and not path.exists():
        return PRESETS[str(source)].model()
    if path.is_dir():
        return load(weights_in(path))
    if path.exists() or path.suffix in MODEL_SUFFIXES:
        return load(path)
    match = REPOSITORY_PATTERN.fullmatch(source) if isinstance(source, str) else None
    if match:
        architecture = match["name"].partition(".")[0]  # timm's names are "architecture.training_tag"
        # A bare name counts as one of timm's repositories only if tipe knows its architecture.
        if match["owner"] or architecture in ARCHITECTURES:
            owner = match["owner"] or "timm/"
            return load(download(owner + match["name"], match["revision"]))
    raise FileError(
        f"{source} is no file or folder, none of {listed(list(PRESETS))}, "
        f"and no repository such as {EXAMPLE_REPOSITORY}"
    )


def weights_in(folder: Path) -> Path:
    """Return a folder's weights file: model.safetensors, or else its only .safetensors file.

    Raises:
        FileError: The folder has no such file, or several.
        FormatError: It has a pickle instead.
    """
    if (folder / WEIGHTS).exists():
        return folder / WEIGHTS
    candidates = sorted(folder.glob("*.safetensors"))
    if len(candidates) > 1:
        raise FileError(f"{folder} holds several .safetensors files; name one of them, such as {candidates[0]}")
    if candidates:
        return candidates[0]
    pickles = sorted(path for path in folder.iterdir() if path.suffix in PICKLE_SUFFIXES)
    if pickles:
        raise FormatError(f"{pickles[0]} is a pickle, which tipe never opens. {FROM_PICKLE.format(str(pickles[0]))}")
    # A folder that has a preset's name, such as "fast", hides that preset.
    hint = f"; to use the preset {folder.name}, move that folder" if folder.name in PRESETS else ""
    raise FileError(f"{folder} holds no .safetensors file{hint}")


def download(repository: str, revision: str | None) -> Path:
    """Return the path of a repository's weights in Hugging Face's cache, with its config.json beside them.

    The files are downloaded only if the cache lacks one of them, so that a run is repeatable, and works offline.

    Args:
        repository: The repository, as "OWNER/NAME".
        revision: A branch, tag or commit, or None for the main branch.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        cached_config = try_to_load_from_cache(repository, CONFIG, revision=revision)
        cached_weights = try_to_load_from_cache(repository, WEIGHTS, revision=revision)
        if isinstance(cached_config, str) and isinstance(cached_weights, str):
            return Path(cached_weights)
        config = Path(hf_hub_download(repository, CONFIG, revision=revision))
        # Parsing refuses an unsupported model before its weights are downloaded in vain.
        parsed(config.read_bytes(), Path(repository, CONFIG))
        return Path(hf_hub_download(repository, WEIGHTS, revision=revision))
    except TipeError:
        raise
    except errors.RevisionNotFoundError:
        raise FileError(f"{repository} has no branch, tag or commit {revision!r}") from None
    except errors.RemoteEntryNotFoundError:
        raise FileError(
            f"{repository} lacks {CONFIG} or {WEIGHTS}, which timm's repositories have. If its weights are a pickle, "
            f"download that. {FROM_PICKLE.format('pytorch_model.bin')}"
        ) from None
    except errors.RepositoryNotFoundError:
        raise FileError(
            f"{repository} is no file or folder, and Hugging Face has no such public repository. "
            "For a private or gated one, set HF_TOKEN"
        ) from None
    except Exception as error:  # huggingface_hub's errors and those of its HTTP library share no narrower base class
        first_line = str(error).partition("\n")[0]
        raise FileError(
            f"{repository} is not in the cache, and cannot be downloaded: {first_line:.200}\n"
            f"Check the name and the network. Or put {CONFIG} and {WEIGHTS} from https://huggingface.co/{repository} "
            "in a folder, and give that: --pretrained FOLDER"
        ) from None
