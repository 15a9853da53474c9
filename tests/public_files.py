"""Files as the public GALIP and DF-GAN code saves them, with seeded weights."""

import pickle
import zlib

import numpy as np
import torch

WORDS = ["<end>", "a", "red", "blue", "circle", "square", "on", "white", "background", "caf"]


def golden_weight(model, key, shape):
    n = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
    gains = {"linear2": 0.25, "to_rgb": 0.5}
    gains |= {"conv_r": 1.75, "joint_conv.2": 1.6} if model == "dfgan" else {}
    if len(shape) >= 2:
        gain = next((gain for part, gain in gains.items() if part in key), 1)
        return n * gain / np.sqrt(np.prod(shape[1:]))
    if key.endswith("fc_gamma.linear2.bias"):
        return 1 + 0.1 * n
    return 0.1 * n if key.endswith(".bias") else 0.5 + 0.1 * n


def seeded_nets(model, layout, clip=None):
    """`layout` gives each net's keys, with their shapes. Frozen ones are CLIP's, in float16."""

    def weight(key, about):
        if about.get("frozen"):
            return clip.weights[key.replace("mapping.CLIP_ViT", "visual")].half()
        return torch.from_numpy(golden_weight(model, key, about["shape"])).float()

    return {net: {k: weight(k, about) for k, about in keys.items()} for net, keys in layout.items()}


def narrow_dfgan():
    """DF-GAN's generator alone, at 16 px."""
    shapes = {"fc": [8 * 16, 100], "to_rgb.1": [3, 4, 3, 3]}
    for block, (inputs, outputs) in enumerate([(8, 8), (8, 4)]):
        own = {"c1": [outputs, inputs, 3, 3], "c2": [outputs, outputs, 3, 3]}
        own |= {"c_sc": [outputs, inputs, 1, 1]} if inputs != outputs else {}
        for fuse, width in (("fuse1", inputs), ("fuse2", outputs)):
            for mlp in (f"affine{n}.fc_{part}" for n in "01" for part in ("gamma", "beta")):
                own |= {f"{fuse}.{mlp}.linear1": [width, 356], f"{fuse}.{mlp}.linear2": [width] * 2}
        shapes |= {f"GBlocks.{block}.{name}": shape for name, shape in own.items()}
    keys = {f"{name}.weight": {"shape": shape} for name, shape in shapes.items()}
    keys |= {f"{name}.bias": {"shape": shape[:1]} for name, shape in shapes.items()}
    return seeded_nets("dfgan", {"netG": keys})


def save_checkpoint(path, nets, prefix="", **others):
    model = {net: {prefix + k: v for k, v in keys.items()} for net, keys in nets.items()}
    torch.save({"model": model, **others}, path)
    return path


def save_damsm(folder, words=WORDS):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        rnn = torch.nn.LSTM(300, 128, bidirectional=True)
        weights = {"encoder.weight": torch.randn(len(WORDS), 300)}
    weights |= {f"rnn.{name}": weight for name, weight in rnn.state_dict().items()}
    torch.save(weights, folder / "text_encoder200.pth", _use_new_zipfile_serialization=False)
    content = [[[1, 2]], [[3]], dict(enumerate(words)), {word: n for n, word in enumerate(words)}]
    (folder / "captions_DAMSM.pickle").write_bytes(pickle.dumps(content, protocol=2))
    return folder / "text_encoder200.pth", folder / "captions_DAMSM.pickle"
