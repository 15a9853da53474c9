"""`galip` and `dfgan` at the paper's size, imported, against recorded steps of the public code."""

import json
import statistics
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import command
from public_files import save_checkpoint, save_damsm, seeded_nets
from safetensors.torch import load_file

import cafegan
from benchmarks.pair import CPU, recorded_gradients
from cafegan.data.loader import Batch
from cafegan.metrics.inception import GalipInception
from cafegan.models.networks import Networks
from cafegan.models.pixels import bounded, from_bytes
from cafegan.models.public import our_part
from cafegan.ranks import Ranks
from cafegan.runs.settings import settings_for_run
from cafegan.runs.stored import find_model
from cafegan.training.origin import Origin
from cafegan.training.step import Step


def close(found, expected, tolerance):
    torch.testing.assert_close(found.reshape(expected.shape), expected, rtol=0, atol=tolerance)


@pytest.fixture
def imported(request, shared, clip, tmp_path):
    name, out = request.param, tmp_path / "model"
    layout = json.loads(shared(f"golden/{name}.json").read_text())
    golden = load_file(shared(f"golden/{name}.safetensors"))
    nets = seeded_nets(name, layout["state_dict"], clip)
    file = save_checkpoint(tmp_path / "state.pth", nets, "module.", optimizers={}, epoch=7)
    weights, vocabulary = save_damsm(tmp_path)
    damsm = ("--text-encoder", weights, "--vocabulary", vocabulary) if name == "dfgan" else ()
    assert command("import", name, file, *damsm, "--out", out) == 0

    # The recorded step applies no update between D's loss and G's.
    still = {"optim.lr_d": 1e-30, "precision": "float32", "batch_size": 3}
    config = settings_for_run({"init": out, "data": "unused"} | still)
    networks = Networks.build(config.model, type(clip)(config.model.clip), 0, CPU)
    Origin.read(None, find_model(out)).initialise(networks, config)
    text = golden["text"]
    others = text.roll(-1 if name == "galip" else 1, 0)
    batch = Batch(
        golden["images"].permute(0, 2, 3, 1),
        text,
        others,
        golden["noise"],
        torch.zeros(len(text)),
    )
    return SimpleNamespace(**locals())


@pytest.mark.parametrize("imported", ["galip", "dfgan"], indirect=True)
def test_images_logits_losses_and_every_gradient_norm(imported):
    networks, batch, golden = imported.networks, imported.batch, imported.golden
    is_galip, model = imported.name == "galip", cafegan.load(imported.out)
    with torch.no_grad():
        images = model.generator(batch.noise, batch.text)
        real, real_embedding = networks.perceive(from_bytes(batch.pixels), embed=is_galip)
        fake, fake_embedding = networks.perceive(images, embed=is_galip)
        close(images.permute(0, 3, 1, 2)[:, :, ::3, ::3], golden["fake"], 1e-4)
        judge = networks.discriminator
        close(judge(real, batch.text), golden["logits_real"], 2e-5)
        close(judge(fake, batch.text), golden["logits_fake"], 2e-5)
        mismatch = judge(real, batch.mismatched_text)
        close(mismatch if is_galip else mismatch.roll(-1), golden["logits_mismatch"], 2e-5)

    step = Step(networks, imported.config, Ranks(CPU))
    with recorded_gradients(step) as gradients:
        terms = step(batch)
    for pair in ("real", "fake", "mismatch"):
        close(terms[f"hinge/{pair}"], golden[f"hinge_{pair}"], 2e-5)
    close(terms["loss/penalty"], golden["penalty"], 1e-4)
    close(terms["loss/d"], golden["loss_d"], 1e-4)
    close(terms["loss/g"], golden["loss_g"], 2e-5)
    if is_galip:
        close(model.text_encoder.encode(imported.layout["captions"]), batch.text, 2e-4)
        close(real_embedding, golden["clip_embed_real"], 2e-4)
        close(fake_embedding, golden["clip_embed_fake"], 2e-4)
        close(terms["similarity"], golden["clip_similarity"], 2e-5)

    def errors(net):
        ours = {k[2:]: v for k, v in gradients.items() if k[0] == net}
        norms = {k[7:]: v for k, v in golden.items() if k.startswith(f"grad_{net}/")}
        return [abs(float(our_part(ours, k).double().norm() / n) - 1) for k, n in norms.items()]

    assert (len(errors("d")), len(errors("g"))) == ((15, 376) if is_galip else (28, 226))
    assert max(errors("d")) < 2e-3
    assert max(errors("g")) < (1e-2 if is_galip else 2e-3)
    assert statistics.median(errors("g")) < 1e-3


@pytest.mark.parametrize("imported", ["galip"], indirect=True)
@torch.no_grad()
def test_fid_features_and_clipsim(imported, shared):
    networks, batch = imported.networks, imported.batch
    golden = load_file(shared("golden/galip-metrics.safetensors"))
    fake = networks.generator(batch.noise, batch.text)
    for kind, images in (("real", from_bytes(batch.pixels)), ("fake", bounded(fake))):
        close(GalipInception()(images), golden[f"inception_{kind}"], 1e-4)
        cosines = F.cosine_similarity(networks.vit(images, embed=True)[1], batch.text)
        close(cosines, golden[f"clipsim_each_{kind}"], 2e-5)
