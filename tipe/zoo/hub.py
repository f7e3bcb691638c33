"""Pretrained models, from Hugging Face or from a folder."""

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

DEFAULT = "fast"
EXAMPLE = "timm/resnet18.a1_in1k"
WEIGHTS = "model.safetensors"
REPOSITORY = re.compile(r"(hf[-_]hub:)?(?P<owner>\w[\w.-]*/)?(?P<name>[\w.-]+)(@(?P<revision>[\w./-]+))?")
PICKLES = (".bin", ".pt", ".pth", ".ckpt")


class Preset(NamedTuple):
    """A backbone and the side of its pictures, also under --freeze. docs/pretrained.md has the measurements."""

    repository: str
    side: int
    frozen_side: int
    may_tune: bool  # whether more than the head learns, where that leaves much to gain

    def model(self, is_frozen: bool = False) -> Model:
        return load(download(self.repository, None)).with_image_size(self.frozen_side if is_frozen else self.side)


PRESETS = {
    "best": Preset("timm/convnext_tiny.fb_in22k", 224, 160, may_tune=True),
    "fast": Preset("timm/efficientnet_b0.ra_in1k", 224, 224, may_tune=False),
    "small": Preset("timm/mobilenetv3_small_100.lamb_in1k", 224, 224, may_tune=True),
}


def pretrained(source: PathLike = DEFAULT) -> Model:
    """A trained model: "best", "fast" or "small"; a Hugging Face repository of timm's; a folder; or a model file.

    It takes RGB from 0 to 1, and knows its own size, crop and normalisation. Only a repository that is not yet
    in the cache uses the network.
    """
    path = as_path(source)
    named = isinstance(source, str) and REPOSITORY.fullmatch(source)
    if source in PRESETS and not path.exists():
        return PRESETS[str(source)].model()
    if path.is_dir():
        return load(weights_in(path))
    if path.exists() or path.suffix in (".safetensors", ".onnx", ".tipe", *PICKLES):
        return load(path)
    if not named or not (named["owner"] or named["name"].partition(".")[0] in ARCHITECTURES):
        raise FileError(
            f"{source} is no file or folder, none of {listed(list(PRESETS))}, and no repository such as {EXAMPLE}"
        )
    return load(download(f"{named['owner'] or 'timm/'}{named['name']}", named["revision"]))


def weights_in(folder: Path) -> Path:
    found = [folder / WEIGHTS] if (folder / WEIGHTS).exists() else sorted(folder.glob("*.safetensors"))
    if len(found) > 1:
        raise FileError(f"{folder} holds several .safetensors files; name one of them, such as {found[0]}")
    if pickles := [] if found else sorted(path for path in folder.iterdir() if path.suffix in PICKLES):
        raise FormatError(f"{pickles[0]} is a pickle, which tipe never opens. {FROM_PICKLE.format(str(pickles[0]))}")
    if not found:
        hint = f"; to mean the word {folder.name}, move that folder" if folder.name in PRESETS else ""
        raise FileError(f"{folder} holds no .safetensors file{hint}")
    return found[0]


def download(repository: str, revision: str | None) -> Path:
    """The weights, with the config beside them. The cache comes first, so that a run repeats, and works offline."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        paths = [try_to_load_from_cache(repository, name, revision=revision) for name in (CONFIG, WEIGHTS)]
        if not all(isinstance(path, str) for path in paths):
            config = Path(hf_hub_download(repository, CONFIG, revision=revision))
            parsed(config.read_bytes(), Path(repository, CONFIG))  # so that no weights are fetched in vain
            paths = [config, hf_hub_download(repository, WEIGHTS, revision=revision)]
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
    except Exception as error:  # those of its HTTP library have no base in common with its own
        raise FileError(
            f"{repository} is not in the cache, and cannot be downloaded: {str(error).partition(chr(10))[0]:.200}\n"
            f"Check the name and the network. Or put {CONFIG} and {WEIGHTS} from https://huggingface.co/{repository} "
            "in a folder, and give that: --pretrained FOLDER"
        ) from None
    return Path(str(paths[1]))
