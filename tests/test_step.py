"""The fast step against the textbook's, and the layers that make it fast."""

from statistics import median

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.pair import Pair, configure, relative_errors
from benchmarks.textbook import open_clip_model
from cafegan.config.resolve import preset_names
from cafegan.config.schema import ClipConfig, EmaConfig
from cafegan.models.calibration import calibrate
from cafegan.models.clip import Clip
from cafegan.models.layers import EnlargingConv
from cafegan.training.acceleration import compile_step
from cafegan.training.average import decay

# Every loss is on, D hardly moves, and the last block is no doubling, as at the paper's size.
WHOLE = {
    "loss.similarity_weight": 4,
    "loss.regulariser_weight": 0.5,
    "loss.penalty_weight": 1e4,
    "optim.lr_d": 1e-12,
    "model.crop_size": 72,
    "model.generator.resolutions": [4, 8, 16, 32, 56],
}


def pair(recipe, **settings):
    return Pair(configure(recipe, "tiny", 4, **WHOLE | settings))


@pytest.mark.parametrize("recipe", preset_names("recipe"))
def test_each_gradient_is_the_textbooks(recipe):
    both = pair(recipe)
    ours, theirs = both.product_gradients(), both.textbook_gradients()
    assert ours.keys() == theirs.keys()
    errors = {
        name: float((ours[name] - true).norm() / true.norm()) for name, true in theirs.items()
    }
    # Rounding can put one unit on the other side of its LeakyReLU's kink, and so move one block.
    assert [name for name, error in errors.items() if not error < 2e-2] == []
    assert median(errors.values()) < 1e-3
    assert all(gradient.any() for gradient in ours.values())


def test_the_generator_is_judged_by_the_updated_discriminator():
    moving = pair("galip", **{"optim.lr_d": 1e-2})
    ours = moving.product_gradients()
    assert relative_errors(ours, moving.textbook_gradients())["g"] < 0.02
    assert relative_errors(ours, pair("galip").product_gradients())["g"] > 0.2


def test_micro_batches_leave_gradients_alone_without_batch_norm():
    split = pair("galip", micro_batches=2).product_gradients()
    assert max(relative_errors(split, pair("galip").product_gradients()).values()) < 1e-3


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("recipe", ["cafegan", "dfgan-plus"])
def test_half_precision_is_close_to_float32(recipe, precision):
    gentle = {"loss.penalty_weight": 2, "loss.similarity_weight": 0}
    half = pair(recipe, precision=precision, **gentle)
    for learner in (half.product.g, half.product.d):
        learner.scaler = torch.amp.GradScaler("cpu", 256, enabled=precision == "fp16")
    errors = relative_errors(half.product_gradients(), pair(recipe, **gentle).product_gradients())
    assert 1e-5 < errors["d"] < 0.1
    assert 1e-5 < errors["g"] < 0.3


@pytest.mark.parametrize("recipe", ["cafegan", "dfgan-plus"])
def test_the_compiled_step_has_no_graph_break_and_the_same_gradients(recipe):
    torch.compiler.reset()
    small = {"model.generator.channels": [8, 8], "model.generator.resolutions": [16, 32]}
    compiled = pair(recipe, **small)
    compile_step(compiled.product, backend="aot_eager")
    with torch._dynamo.error_on_graph_break(True):
        gradients = compiled.product_gradients()
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled.product(compiled.batch)
    assert (
        max(relative_errors(gradients, pair(recipe, **small).product_gradients()).values()) < 1e-3
    )


@given(side=st.integers(1, 20), factor=st.sampled_from([1, 1.75, 2]))
def test_enlarging_convolution_is_upsampling_then_convolution(side, factor):
    torch.manual_seed(side)
    layer = EnlargingConv(3, 2, int(side * factor)).double()
    x = torch.randn(2, 3, side, side, dtype=torch.float64)
    direct = F.conv2d(F.interpolate(x, layer.side), layer.weight, layer.bias, padding=1)
    torch.testing.assert_close(layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), direct)


@torch.no_grad()
def test_our_towers_are_open_clips():
    clip = Clip(ClipConfig(image_size=96))
    theirs, text = open_clip_model(clip), clip.text()
    captions = ["a bird", "", "a bird", "wings " * 100, "ein Vögelchen 🐦"]
    expected = theirs.encode_text(text.tokenize(captions))
    torch.testing.assert_close(text.encode(captions), expected, atol=1e-4, rtol=0)
    assert ["wings" in message for message in text.omissions(captions)] == [True]

    unit = torch.rand(2, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    mean = torch.tensor([0.48145466, 0.4578275, 0.40821073])[:, None, None]
    std = torch.tensor([0.26862954, 0.26130258, 0.27577711])[:, None, None]
    _, embedding = clip.vision()((2 * unit - 1).permute(0, 2, 3, 1), embed=True)
    torch.testing.assert_close(
        embedding, theirs.encode_image((unit - mean) / std), atol=1e-4, rtol=0
    )


@torch.no_grad()
def test_calibration_gives_the_statistics_of_the_weights_at_hand():
    both = pair("cafegan")
    generator, inputs = both.networks().generator, (both.batch.noise, both.batch.text)
    in_training = generator(*inputs)
    assert not torch.allclose(generator.eval()(*inputs), in_training, atol=1e-4)
    calibrate(generator, [inputs, inputs])
    torch.testing.assert_close(generator(*inputs), in_training, atol=1e-5, rtol=0)
    alone = generator(*(x[:1] for x in inputs))
    torch.testing.assert_close(alone, in_training[:1], atol=1e-5, rtol=0)


def test_the_average_halves_in_its_half_life_and_ramps_up_to_it():
    config = EmaConfig(half_life=640, ramp=0.05)
    assert decay(config, step=10_000, batch_size=64) ** 10 == pytest.approx(0.5)
    assert decay(config, step=20, batch_size=64) == pytest.approx(0.5)
    assert decay(EmaConfig(half_life=0), step=10_000, batch_size=64) == 0


def test_a_second_micro_batch_costs_one_more_generator_pass():
    unprojected = {"model.discriminator.project_to": None, "loss.similarity_weight": 0}
    one, two = (pair("galip", micro_batches=n, **unprojected) for n in (1, 2))
    assert 1.05 < two.product_flop_per_sample() / one.product_flop_per_sample() < 1.5
