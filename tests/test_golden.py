"""`galip` at the paper's size against one recorded step of the public GALIP code."""

import json
import re
import statistics
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from benchmarks.pair import CPU, configure, recorded_gradients
from cafegan.data.loader import Batch
from cafegan.metrics.inception import GalipInception
from cafegan.models.clip import Clip
from cafegan.models.pixels import bounded, from_bytes
from cafegan.ranks import Ranks
from cafegan.training.networks import Networks
from cafegan.training.step import Step

RENAMES = [
    (r"^netG\.fc_code", "g/stem"),
    (r"^netG\.mapping\.FBlocks", "g/fusion"),
    (r"^netG\.mapping\.conv_fuse", "g/adapter.to_tokens"),
    (r"^netG\.mapping\.conv", "g/adapter.from_tokens"),
    (r"^netG\.mapping\.fc_prompt", "g/adapter.prompts"),
    (r"^netG\.GBlocks", "g/up"),
    (r"^netG\.to_rgb\.1", "g/to_rgb"),
    (r"^netD\.DBlocks\.(\d)\.beta", r"d/level_gains.\1"),
    (r"^netD\.DBlocks", "d/blocks"),
    (r"^netD\.main", "d/last"),
    (r"^netC\.joint_conv\.0", "d/head.joint"),
    (r"^netC\.joint_conv\.2", "d/head.logit"),
    (r"\.(c1|conv_r\.0)\.", ".conv1."),
    (r"\.(c2|conv_r\.2)\.", ".conv2."),
    (r"\.(c_sc|conv_s)\.", ".shortcut."),
    (r"\.gamma$", ".gain"),
    (r"\.affine\d\.fc_\w+\.linear1", ".hidden"),
    (r"\.affine\d\.fc_\w+\.linear2", ""),
]


def our_part(tensors, public_name):
    name = public_name
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    if mlp := re.search(r"affine(\d)\.fc_(gamma|beta)", public_name):
        return tensors[name].chunk(4)[2 * int(mlp[1]) + (mlp[2] == "beta")]
    return tensors[name]


def golden_weight(key, shape):
    n = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
    if len(shape) >= 2:
        gain = 0.25 if "linear2" in key else 0.5 if "to_rgb" in key else 1
        return n * gain / np.sqrt(np.prod(shape[1:]))
    if key.endswith("fc_gamma.linear2.bias"):
        return 1 + 0.1 * n
    return 0.1 * n if key.endswith(".bias") else 0.5 + 0.1 * n


def close(found, expected, tolerance):
    torch.testing.assert_close(found.reshape(expected.shape), expected, rtol=0, atol=tolerance)


@pytest.fixture
def galip(shared):
    layout = json.loads(shared("golden/galip.json").read_text())
    golden = load_file(shared("golden/galip.safetensors"))
    # The recorded step applies no update between D's loss and G's.
    config = configure("galip", "paper", 3, **{"optim.lr_d": 1e-30})
    clip = Clip(config.model.clip)
    networks = Networks.build(config.model, clip, 0, CPU)
    ours = {
        f"{prefix}/{name}": parameter.data.fill_(torch.nan)
        for prefix, network in (("g", networks.generator), ("d", networks.discriminator))
        for name, parameter in network.named_parameters()
    }
    for net, keys in layout["state_dict"].items():
        for key, about in keys.items():
            if not about.get("frozen") and not about.get("unused"):
                weight = torch.from_numpy(golden_weight(key, about["shape"]))
                our_part(ours, f"{net}.{key}").copy_(weight)
    assert all(parameter.isfinite().all() for parameter in ours.values())
    text = golden["text"]
    batch = Batch(golden["images"].permute(0, 2, 3, 1), text, text.roll(-1, 0), golden["noise"])
    close(clip.text().encode(layout["captions"]), text, 2e-4)
    return config, networks, batch, golden


def test_images_logits_losses_and_every_gradient_norm(galip):
    config, networks, batch, golden = galip
    taps = config.model.discriminator.taps
    with torch.no_grad():
        images = networks.generator(batch.noise, batch.text)
        real, real_embedding = networks.vit(from_bytes(batch.pixels), taps, embed=True)
        fake, fake_embedding = networks.vit(images, taps, embed=True)
        close(images.permute(0, 3, 1, 2)[:, :, ::3, ::3], golden["fake"], 1e-4)
        close(real_embedding, golden["clip_embed_real"], 2e-4)
        close(fake_embedding, golden["clip_embed_fake"], 2e-4)
        judge = networks.discriminator
        close(judge(real, batch.text), golden["logits_real"], 2e-5)
        close(judge(fake, batch.text), golden["logits_fake"], 2e-5)
        close(judge(real, batch.mismatched_text), golden["logits_mismatch"], 2e-5)

    step = Step(networks, config, Ranks(CPU))
    with recorded_gradients(step) as gradients:
        terms = step(batch)
    for pair in ("real", "fake", "mismatch"):
        close(terms[f"hinge/{pair}"], golden[f"hinge_{pair}"], 2e-5)
    close(terms["loss/penalty"], golden["penalty"], 1e-4)
    close(terms["loss/d"], golden["loss_d"], 1e-4)
    close(terms["loss/g"], golden["loss_g"], 2e-5)
    close(terms["similarity"], golden["clip_similarity"], 2e-5)

    def errors(kind):
        norms = {k.removeprefix(kind): v for k, v in golden.items() if k.startswith(kind)}
        found = {key: our_part(gradients, key).double().norm() for key in norms}
        return [abs(float(found[key] / norm) - 1) for key, norm in norms.items()]

    assert (len(errors("grad_d/")), len(errors("grad_g/"))) == (15, 376)
    assert max(errors("grad_d/")) < 2e-3
    assert max(errors("grad_g/")) < 1e-2
    assert statistics.median(errors("grad_g/")) < 1e-3


@torch.no_grad()
def test_fid_features_and_clipsim(galip, shared):
    _, networks, batch, _ = galip
    golden = load_file(shared("golden/galip-metrics.safetensors"))
    fake = networks.generator(batch.noise, batch.text)
    for kind, images in (("real", from_bytes(batch.pixels)), ("fake", bounded(fake))):
        close(GalipInception()(images), golden[f"inception_{kind}"], 1e-4)
        cosines = F.cosine_similarity(networks.vit(images, embed=True)[1], batch.text)
        close(cosines, golden[f"clipsim_each_{kind}"], 2e-5)
