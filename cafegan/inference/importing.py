"""Turning a checkpoint of the public GALIP or DF-GAN code into an exported model."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from cafegan.config.resolve import resolve
from cafegan.config.schema import Config
from cafegan.config.settings import Settings
from cafegan.errors import UserError
from cafegan.inference.export import model_folder
from cafegan.inference.weights import ModelWeights, storable
from cafegan.models import public
from cafegan.models.clip import Clip
from cafegan.models.networks import build_discriminator, build_generator
from cafegan.runs.checkpoints import GENERATOR_FILE
from cafegan.runs.stored import DISCRIMINATOR_FILE, Description

STEMS = {"galip": "netG.fc_code.weight", "dfgan": "netG.fc.weight"}
TITLES = {"galip": "GALIP", "dfgan": "DF-GAN"}


def import_checkpoint(
    recipe: str, file: Path, out: Path, damsm_files: tuple[Path, Path] | None
) -> None:
    tensors, epoch = public.read_checkpoint(file)
    found = next((name for name, stem in STEMS.items() if stem in tensors), None)
    if found is None:
        raise UserError(f"{file} holds a netG, but not GALIP's or DF-GAN's. Check the file.")
    if found != recipe:
        raise UserError(f"{file} is a {TITLES[found]} checkpoint. Use `cafegan import {found}`.")
    if recipe == "dfgan" and damsm_files is None:
        raise UserError(
            "A DF-GAN checkpoint needs the text encoder that it trained with. Add --text-encoder "
            "DAMSMencoder/text_encoder200.pth --vocabulary captions_DAMSM.pickle."
        )
    text_encoder = public.read_damsm(*damsm_files).tensors if damsm_files else {}

    try:
        config = _config(recipe, tensors)
        clip = Clip(config.model.clip)
        vit = clip.vision() if recipe == "galip" else None
        _check_frozen_vit(tensors, clip)
        generator = build_generator(config.model, clip, vit)
        public.fill(generator, {k: v for k, v in tensors.items() if k.startswith("netG.")})
        discriminator = build_discriminator(config.model, clip, vit)
        if judging := {k: v for k, v in tensors.items() if not k.startswith("netG.")}:
            public.fill(discriminator, judging)
    except ValueError as error:
        raise UserError(
            f"{file} is not the published {TITLES[recipe]}: {error}. Give a whole checkpoint of "
            "the unchanged public code."
        ) from None

    origin = f"the public {TITLES[recipe]} code" + ("" if epoch is None else f", at epoch {epoch}")
    with model_folder(out, Description.of(config, imported_from=origin), scores=None) as folder:
        weights = ModelWeights(storable(generator.state_dict()), text_encoder)
        save_file(weights.tensors(), folder / GENERATOR_FILE)
        if judging:
            save_file(storable(discriminator.state_dict()), folder / DISCRIMINATOR_FILE)


def _config(recipe: str, tensors: Mapping[str, Tensor]) -> Config:
    """The recipe at the paper's size, with the widths that the public code lets users change."""
    blocks: list[int] = []
    while (conv := tensors.get(f"netG.GBlocks.{len(blocks)}.c2.weight")) is not None:
        blocks.append(len(conv))
    if not blocks:
        raise ValueError("it has no up blocks")
    settings: Settings = {
        "model.generator.noise_width": tensors[STEMS[recipe]].shape[-1],
        "model.generator.channels": blocks,
    }
    if recipe == "dfgan":
        sides = [8 * 2**n for n in range(len(blocks))]
        settings |= {
            "model.text.encoder": "damsm",
            "model.generator.resolutions": sides,
            "model.crop_size": sides[-1],
            "model.discriminator.channels": 8 * blocks[-1],
            "model.discriminator.head_channels": 2 * blocks[-1],
        }
    return resolve({"recipe": recipe, "data": "."} | settings)


def _check_frozen_vit(tensors: Mapping[str, Tensor], clip: Clip) -> None:
    """The checkpoint's copy of CLIP is dropped, so it must be the one that we download."""
    for name, theirs in tensors.items():
        if name.startswith(public.FROZEN_VIT):
            ours = clip.weights.get("visual." + name.removeprefix(public.FROZEN_VIT))
            same_shape = ours is not None and ours.shape == theirs.shape
            if ours is None or not same_shape or not torch.allclose(ours, theirs, 2e-3, 1e-4):
                raise ValueError("its frozen ViT is not OpenAI's ViT-B/32")
