"""Pretrained weights, from the model hub or a local file."""

import pickle
import warnings
from http.client import HTTPException
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from cafegan.config.hub import is_hub_name
from cafegan.console import say
from cafegan.errors import UserError
from cafegan.storage import file_hash


def download(repository: str, filename: str) -> Path:
    """A cached file is used without asking the hub, so nodes with no network start at once."""
    cached = try_to_load_from_cache(repository, filename)
    if isinstance(cached, str):
        return Path(cached)
    say(f"Downloading {repository} from huggingface.co")
    try:
        return Path(hf_hub_download(repository, filename))
    except Exception as error:  # The hub's client raises its own errors and those of its transport.
        raise UserError(
            f"Could not download the weights {repository} ({type(error).__name__}). Connect to "
            "huggingface.co, or set HF_HOME to a copy of a cache that holds them."
        ) from None


def hub_or_own(source: str, weights: str, *others: str) -> tuple[Path, str]:
    """The folder that holds a hub model's files or the user's copy, and a name for the weights."""
    if is_hub_name(source):
        return [download(source, name) for name in (*others, weights)][-1].parent, source
    folder = Path(source).expanduser()
    for name in (weights, *others):
        if not (folder / name).is_file():
            raise UserError(f"There is no {folder / name}. Give a model's folder, or its hub name.")
    return folder, _content_name(folder / weights)


def published_or_own(url: str, own: str | None, name: str) -> tuple[dict[str, Tensor], str]:
    """The weights at `url` or in the user's file, and a name that is equal for equal files."""
    path = Path(torch.hub.get_dir()) / "checkpoints" / url.rpartition("/")[2]
    published_hash = path.stem.rpartition("-")[2]
    if own is None and not path.exists():
        say(f"Downloading {url}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path), published_hash, progress=False)
        except (OSError, RuntimeError, HTTPException) as error:
            raise UserError(
                f"Could not download {url} ({type(error).__name__}). Fetch it on another "
                f"machine, and give --weights {name}=FILE."
            ) from None
    file = Path(own).expanduser() if own else path
    weights = read_torch_file(file)
    if not isinstance(weights, dict):
        raise UserError(f"{file} holds no named weights. Give the file at {url}")
    return weights, path.stem if file_hash(file).startswith(published_hash) else _content_name(file)


def _content_name(path: Path) -> str:
    return f"own weights {file_hash(path)[:16]}"


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"Cannot read {path} as safetensors ({error}). Replace it with a whole copy."
        ) from None


def read_torch_file(path: Path) -> Any:
    """What `torch.save` wrote, if that is only tensors and plain data. Nothing in it is run."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Unpickling other bytes can raise nearly anything.
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UserError(
                f"{path} holds pickled code, which is never run. Save only its state dicts."
            ) from None
        raise UserError(
            f"{path} is not a PyTorch checkpoint, or is cut short. Download it again."
        ) from None
