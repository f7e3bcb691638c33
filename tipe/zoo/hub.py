"""Pretrained models, from Hugging Face or from a folder."""

import re
from pathlib import Path

from tipe.errors import FileError, FormatError
from tipe.formats import FROM_PICKLE, load
from tipe.formats.safetensors import CONFIG
from tipe.model import Model
from tipe.support.files import PathLike, as_path

DEFAULT = "timm/resnet18.a1_in1k"
WEIGHTS = "model.safetensors"
PICKLES = (".bin", ".pt", ".pth", ".ckpt")


def pretrained(source: PathLike = DEFAULT) -> Model:
    """A trained model, from a Hugging Face repository of timm's, a folder, or a .safetensors or other model file.

    It takes RGB from 0 to 1, and knows its own size, crop and normalisation. Only a repository that is not yet
    in the cache uses the network.
    """
    path = as_path(source)
    is_repository = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)
    if path.is_dir():
        return load(weights_in(path))
    if path.exists() or path.suffix in (".safetensors", ".onnx", ".tipe", *PICKLES):
        return load(path)
    if not is_repository:
        raise FileError(f"{source} is no file or folder, and no repository such as {DEFAULT}")
    return load(download(str(source)))


def weights_in(folder: Path) -> Path:
    found = [folder / WEIGHTS] if (folder / WEIGHTS).exists() else sorted(folder.glob("*.safetensors"))
    if len(found) > 1:
        raise FileError(f"{folder} holds several .safetensors files; name one of them, such as {found[0]}")
    if pickles := [] if found else sorted(path for path in folder.iterdir() if path.suffix in PICKLES):
        raise FormatError(f"{pickles[0]} is a pickle, which tipe never opens. {FROM_PICKLE.format(str(pickles[0]))}")
    if not found:
        raise FileError(f"{folder} holds no .safetensors file")
    return found[0]


def download(repository: str) -> Path:
    """The weights, with the config beside them. The cache comes first, so that a run repeats, and works offline."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        paths = [try_to_load_from_cache(repository, name) for name in (CONFIG, WEIGHTS)]
        if not all(isinstance(path, str) for path in paths):
            paths = [hf_hub_download(repository, name) for name in (CONFIG, WEIGHTS)]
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
