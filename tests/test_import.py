"""Importing the public code's files, DAMSM, and starting a run from another model."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK, command, final_bytes, refusal, train
from public_files import WORDS, narrow_dfgan, save_checkpoint, save_damsm
from safetensors.torch import load_file

import cafegan
from cafegan.models.public import read_damsm

QUIET = "--batch-size", 4, "--eval-every", 0, "--sample-every", 0, "--wandb.mode", "disabled"
QUIET += "--device", "cpu"


@pytest.fixture
def damsm(tmp_path):
    weights, vocabulary = save_damsm(tmp_path)
    return "--text-encoder", weights, "--vocabulary", vocabulary


def outputs(model):
    generator, chance = cafegan.load(model).generator, torch.Generator().manual_seed(0)
    return generator(*(torch.randn(3, w, generator=chance) for w in (100, generator.text_width)))


def test_damsm_is_its_bi_lstm_evaluated_directly(tmp_path):
    files = save_damsm(tmp_path)
    w = {name: weight.double().numpy() for name, weight in torch.load(files[0]).items()}

    def last_state(words, side):
        h = c = np.zeros(128)
        for word in words:
            x = w["encoder.weight"][WORDS.index(word)]
            gates = w[f"rnn.weight_ih_l0{side}"] @ x + w[f"rnn.bias_ih_l0{side}"]
            gates += w[f"rnn.weight_hh_l0{side}"] @ h + w[f"rnn.bias_hh_l0{side}"]
            i, f, _, o = np.split(1 / (1 + np.exp(-gates)), 4)
            c = f * c + i * np.tanh(np.split(gates, 4)[2])
            h = o * np.tanh(c)
        return h

    read_as = {"Red!": "red", "A blue, unheard-of square on café": "a blue square on caf"}
    read_as["🐦"] = "<end>"
    found = read_damsm(*files).encode(list(read_as))
    for row, words in zip(found, map(str.split, read_as.values()), strict=True):
        direct = np.concatenate([last_state(words, ""), last_state(words[::-1], "_reverse")])
        np.testing.assert_allclose(row, direct, atol=1e-5)


def test_each_public_layout_gives_the_same_model(tmp_path, damsm):
    nets = narrow_dfgan()
    halves = {"netG": {name: weight.half() for name, weight in nets["netG"].items()}}
    files = [
        save_checkpoint(tmp_path / "alone.pth", nets),
        save_checkpoint(tmp_path / "many.pth", nets, "module.", optimizers={}, scalers={}, epoch=3),
        save_checkpoint(tmp_path / "half.pth", halves),
    ]
    for file in files:
        assert command("import", "dfgan", file, *damsm, "--out", tmp_path / file.stem) == 0
    alone, many, half = (outputs(tmp_path / file.stem) for file in files)
    assert alone.shape == (3, 16, 16, 3)
    assert torch.equal(alone, many)
    assert 0 < (alone - half).abs().max() < 0.01
    assert "epoch 3" in (tmp_path / "many/README.md").read_text()


def test_an_import_carries_its_damsm_through_fine_tuning_and_export(
    tmp_path, damsm, shapes, capsys
):
    file, model = save_checkpoint(tmp_path / "g.pth", narrow_dfgan()), tmp_path / "model"
    assert command("import", "dfgan", file, *damsm, "--out", model) == 0
    for path in (file, *damsm[1::2]):
        path.unlink()
    flags = "--init", model, *QUIET
    run = train(tmp_path / "run", shapes, *flags, "--steps", 0).path
    assert torch.equal(outputs(run), outputs(model))
    shutil.rmtree(model)
    train(run, shapes, *flags, "--steps", 2)
    assert command("export", run, "--out", model) == 0
    shutil.rmtree(run)
    assert command("sample", model, "a red zebra", "--out", tmp_path / "out") == 0
    assert "ignores: zebra" in capsys.readouterr().err
    assert "has no word of" in refusal(capsys, "sample", model, "鳥 🐦", "--out", tmp_path / "out")


def test_a_run_trains_on_the_users_damsm_and_then_needs_no_file(tmp_path, damsm, shapes, capsys):
    flags = *QUICK, "--recipe", "dfgan-plus", "--model.text.encoder", "damsm"
    bare = "train", "--run", tmp_path / "bare", "--data", shapes, *flags
    assert "--model.text.weights" in refusal(capsys, *bare)
    flags += "--model.text.weights", damsm[1], "--model.text.vocabulary", damsm[3]
    whole, parted = (train(tmp_path / f"{n}", shapes, *flags, "--steps", n).path for n in (3, 1))
    damsm[1].unlink()
    assert final_bytes(train(parted, shapes, *flags, "--steps", 3).path) == final_bytes(whole)
    assert command("export", whole, "--out", tmp_path / "model") == 0
    assert str(tmp_path) not in (tmp_path / "model/config.json").read_text()


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_wrong_files_are_named_and_nothing_in_them_runs(tmp_path, damsm, capsys):
    def message(kind, file, *flags):
        return refusal(capsys, "import", kind, file, *flags, "--out", tmp_path / "out")

    nets, bad = narrow_dfgan(), tmp_path / "bad.pth"
    good = save_checkpoint(tmp_path / "good.pth", nets)
    assert "is a DF-GAN checkpoint" in message("galip", good)
    assert "--vocabulary" in message("dfgan", good)
    assert "no file" in message("galip", bad)
    for content in (b"", b"<html>", good.read_bytes()[:999]):
        bad.write_bytes(content)
        assert "not a PyTorch checkpoint" in message("galip", bad)
    assert "holds no netG" in message("galip", damsm[1])
    assert "not DAMSM's text encoder" in message("dfgan", good, damsm[0], good, *damsm[2:])
    save_checkpoint(bad, {"netG": {"fc_code.weight": torch.zeros(1, 1)}})
    assert "is a GALIP checkpoint" in message("dfgan", bad, *damsm)
    del nets["netG"]["GBlocks.1.fuse2.affine1.fc_beta.linear2.bias"]
    assert "up.1.fuse2.bias are missing" in message("dfgan", save_checkpoint(bad, nets), *damsm)
    assert "cafegan import" in refusal(capsys, "sample", good, "a bird", "--out", tmp_path / "out")

    save_checkpoint(bad, nets, extra=Touches(tmp_path / "ran"))
    assert "pickled code" in message("dfgan", bad, *damsm)
    save_damsm(tmp_path, WORDS[:-1])
    assert "of one dataset" in message("dfgan", good, *damsm)
    damsm[3].write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    assert "asks to run" in message("dfgan", good, *damsm)
    assert not {"ran", "out"} & {path.name for path in tmp_path.iterdir()}


def test_a_galip_warm_starts_a_cafegan_with_the_same_pictures(tmp_path, shapes, capsys):
    galip = train(tmp_path / "galip", shapes, *QUICK, "--recipe", "galip", "--steps", 4)
    flags = "--init", galip.path, "--recipe", "cafegan", *QUIET
    warm = train(tmp_path / "warm", shapes, *flags, "--steps", 0)
    assert cafegan.load(warm.path).generator.config.up_attention
    torch.testing.assert_close(outputs(warm.path), outputs(galip.path), atol=1e-5, rtol=0)
    before, after = (
        load_file(r.checkpoints()[-1].path / "training.safetensors") for r in (galip, warm)
    )
    assert torch.equal(before["d/weights/last.gain"], after["d/weights/last.gain"])

    train(warm.path, shapes, *flags, "--steps", 3)
    later = load_file(warm.checkpoints()[-1].path / "training.safetensors")
    assert all(not torch.equal(later[n], after[n]) for n in after if n.startswith("g/weights"))

    back = "train", "--data", shapes, "--init", warm.path, "--run"
    assert "Cannot start from" in refusal(capsys, *back, tmp_path / "back", "--recipe", "galip")
    assert "has begun" in refusal(capsys, *back, galip.path)
