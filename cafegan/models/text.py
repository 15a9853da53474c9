"""Choosing a model's frozen text encoder."""

from collections.abc import Mapping

from torch import Tensor

from cafegan.config.schema import ModelConfig
from cafegan.errors import UserError
from cafegan.models import damsm
from cafegan.models.clip import Clip, TextTower
from cafegan.models.public import read_damsm

TextEncoder = TextTower | damsm.Damsm


def text_width(config: ModelConfig, clip: Clip) -> int:
    return clip.embedding_width if config.text.encoder == "clip" else damsm.WIDTH


def text_encoder(config: ModelConfig, clip: Clip, stored: Mapping[str, Tensor]) -> TextEncoder:
    """A model carries its DAMSM with it, in `stored`. Only a new run reads the user's files."""
    text = config.text
    if text.encoder == "clip":
        return clip.text()
    if stored:
        return damsm.Damsm(stored)
    if text.weights is None or text.vocabulary is None:
        raise UserError(
            "DAMSM is a separate download. Give --model.text.weights text_encoder200.pth and "
            "--model.text.vocabulary captions_DAMSM.pickle."
        )
    return read_damsm(text.weights, text.vocabulary)
