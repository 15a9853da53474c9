"""Pretrained weights, from the model hub or a local file."""

from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from cafegan.console import say
from cafegan.errors import UserError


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


def read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"Cannot read {path} as safetensors ({error}). Replace it with a whole copy."
        ) from None
