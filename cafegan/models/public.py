"""Files of the public GALIP and DF-GAN code: reading them safely, and renaming their weights."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from cafegan.errors import UserError
from cafegan.models.damsm import Damsm
from cafegan.pretrained import read_torch_file

Tensors = dict[str, Tensor]

RENAMES = [
    (r"^netG\.(fc_code|fc)\.", "stem."),
    (r"^netG\.mapping\.FBlocks", "fusion"),
    (r"^netG\.mapping\.conv_fuse", "adapter.to_tokens"),
    (r"^netG\.mapping\.conv", "adapter.from_tokens"),
    (r"^netG\.mapping\.fc_prompt", "adapter.prompts"),
    (r"^netG\.GBlocks", "up"),
    (r"^netG\.to_rgb\.1", "to_rgb"),
    (r"^netD\.conv_img", "from_rgb"),
    (r"^netD\.DBlocks\.(\d)\.beta", r"level_gains.\1"),
    (r"^netD\.DBlocks", "blocks"),
    (r"^netD\.main", "last"),
    (r"^netC\.joint_conv\.0", "head.joint"),
    (r"^netC\.joint_conv\.2", "head.logit"),
    (r"\.(c1|conv_r\.0)\.", ".conv1."),
    (r"\.(c2|conv_r\.2)\.", ".conv2."),
    (r"\.(c_sc|conv_s)\.", ".shortcut."),
    (r"\.gamma$", ".gain"),
    (r"\.affine\d\.fc_\w+\.linear1", ".hidden"),
    (r"\.affine\d\.fc_\w+\.linear2", ""),
]
# The public discriminators hold these in every block, and read them only in some.
UNREAD = re.compile(r"^netD\..*\.(conv_s\.\w+|beta)$")
FROZEN_VIT = "netG.mapping.CLIP_ViT."


def our_part(ours: Mapping[str, Tensor], public_name: str) -> Tensor | None:
    """The view of our tensors that holds a public one. Four affine MLPs share each of ours."""
    name = public_name
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    if name not in ours:
        return None
    if mlp := re.search(r"affine(\d)\.fc_(gamma|beta)", public_name):
        part = ours[name].chunk(4)[2 * int(mlp[1]) + (mlp[2] == "beta")]
        return part if ".hidden." in name else part[0]
    return ours[name]


def fill(network: nn.Module, public: Mapping[str, Tensor]) -> None:
    """Give a network the public weights. Raises ValueError unless they are all and only its own."""
    ours = {name: p.data.fill_(torch.nan) for name, p in network.named_parameters()}
    for name, weight in public.items():
        part = our_part(ours, name)
        if part is not None and part.shape == weight.shape:
            part.copy_(weight)
        elif part is not None:
            raise ValueError(f"{name} has the shape {list(weight.shape)}, not {list(part.shape)}")
        elif not (name.startswith(FROZEN_VIT) or UNREAD.match(name)):
            raise ValueError(f"the published model has no {name}")
    for name, weight in ours.items():
        if not weight.isfinite().all():
            raise ValueError(f"the weights for {name} are missing or not finite")


def read_checkpoint(path: Path) -> tuple[Tensors, int | None]:
    """Its tensors, as `netG.NAME`, `netD.NAME` and `netC.NAME`, and its epoch."""
    content = read_torch_file(path)
    nets = content.get("model", content) if isinstance(content, Mapping) else {}
    if not isinstance(nets, Mapping) or not isinstance(nets.get("netG"), Mapping):
        raise UserError(
            f"{path} is not a checkpoint of GALIP or DF-GAN: it holds no netG. "
            "Give a state_epoch_N.pth."
        )
    tensors = {
        f"{net}.{name}": weight
        for net in ("netG", "netD", "netC")
        for name, weight in _plain(nets.get(net)).items()
    }
    epoch = content.get("epoch")
    return tensors, epoch if isinstance(epoch, int) else None


def read_damsm(weights_file: Path, vocabulary_file: Path) -> Damsm:
    weights, words = _plain(read_torch_file(weights_file)), _read_words(vocabulary_file)
    if "encoder.weight" in weights and len(weights["encoder.weight"]) != len(words):
        raise UserError(
            f"{weights_file} knows {len(weights['encoder.weight']):,} words and {vocabulary_file} "
            f"lists {len(words):,}. Give the two files of one dataset."
        )
    vocabulary = torch.frombuffer(bytearray("\n".join(words).encode()), dtype=torch.uint8)
    try:
        return Damsm(weights | {"vocabulary": vocabulary})
    except (KeyError, RuntimeError):
        raise UserError(
            f"{weights_file} is not DAMSM's text encoder. Give DAMSMencoder/text_encoderN.pth."
        ) from None


def _plain(state: Any) -> Tensors:
    """In float32, and without the prefix that training on several GPUs leaves."""
    entries = state.items() if isinstance(state, Mapping) else ()
    return {
        str(name).removeprefix("module."): weight.detach().float().contiguous().clone()
        for name, weight in entries
        if isinstance(weight, Tensor)
    }


class _DataOnly(pickle.Unpickler):
    """A pickle can call only what it first looks up, so this one yields lists, dicts and text."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _read_words(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            by_number = _DataOnly(file, encoding="utf-8").load()[2]
        words = [by_number[number] for number in range(len(by_number))]
        if not all(isinstance(word, str) and "\n" not in word for word in words):
            raise ValueError("it lists no words")
    except Exception as error:  # Unpickling other bytes can raise nearly anything.
        raise UserError(
            f"Cannot read {path} as DAMSM's vocabulary ({' '.join(str(error).split())[:100]}). "
            "Give an unchanged captions_DAMSM.pickle."
        ) from None
    return words
