"""The fast step against the textbook's."""

import pytest
import torch

from benchmarks.counts import count
from benchmarks.pair import Pair, configure, relative_errors
from benchmarks.textbook import open_clip_model
from cafegan.config.resolve import preset_names
from cafegan.config.schema import ClipConfig, EmaConfig
from cafegan.models.calibration import calibrate
from cafegan.models.clip import Clip, VisionTower
from cafegan.training.average import decay

# Every loss is on, D hardly moves, and the last block is no doubling, as at the paper's size.
WHOLE = {
    "loss.similarity_weight": 4,
    "loss.regulariser_weight": 0.5,
    "loss.penalty_weight": 1e4,
    "optim.lr_d": 1e-12,
    "model.crop_size": 72,
    "model.generator.channels": [128, 64, 32, 16, 16],
    "model.generator.resolutions": [4, 8, 16, 32, 56],
}
# The ablations only combine the others' parts.
EVERY_RECIPE = [
    pytest.param(name, marks=[pytest.mark.slow] if name.startswith("ablation") else [])
    for name in preset_names("recipe")
]


def pair(recipe, **settings):
    return Pair(configure(recipe, "tiny", 4, **WHOLE | settings))


def gradient_errors(both):
    ours, theirs = both.product_gradients(), both.textbook_gradients()
    assert ours.keys() == theirs.keys()
    assert all(gradient.any() for gradient in ours.values())
    return {name: float((ours[name] - true).norm() / true.norm()) for name, true in theirs.items()}


@pytest.mark.parametrize("recipe", EVERY_RECIPE)
def test_each_gradient_is_the_textbooks_in_float64(recipe):
    both = pair(recipe, batch_norm_group=2)
    both.to_float64()
    assert {name: e for name, e in gradient_errors(both).items() if not e < 1e-4} == {}


@pytest.mark.parametrize("recipe", ["galip", "cafegan", "cafegan-plus", "dfgan", "dfgan-plus"])
def test_each_gradient_is_the_textbooks_with_a_cpus_kernels(recipe):
    # In float32, rounding puts about one unit in a million on the other side of its LeakyReLU's
    # kink, which moves the gradients of all the layers before it. Orthogonalising magnifies that.
    errors = gradient_errors(pair(recipe, **{"optim.orthogonalise": False}))
    # Through the ResNet, the textbook's own float32 lies up to 2% from its float64.
    limit = 0.1 if recipe == "cafegan-plus" else 2e-2
    assert {name: error for name, error in errors.items() if not error < limit} == {}


def test_the_generator_is_judged_by_the_updated_discriminator():
    moving = pair("galip", **{"optim.lr_d": 1e-2})
    ours = moving.product_gradients()
    assert relative_errors(ours, moving.textbook_gradients())["g"] < 0.02
    assert relative_errors(ours, pair("galip").product_gradients())["g"] > 0.2


@pytest.mark.parametrize("recipe", ["cafegan", "ablation-d"])
def test_output_far_out_of_range_is_pulled_back_even_through_a_saturated_tanh(recipe):
    both = pair(recipe, **{"loss.range_weight": 3e3})
    both.product.networks.generator.to_rgb.bias.data.copy_(torch.tensor([50, -50, 50]))
    pull = both.product_gradients()["g/to_rgb.bias"]
    assert pull.tolist() == pytest.approx([1e3, -1e3, 1e3], rel=1e-2)


def test_micro_batches_leave_gradients_alone_without_batch_norm():
    split = pair("galip", micro_batches=2).product_gradients()
    assert max(relative_errors(split, pair("galip").product_gradients()).values()) < 1e-3


def test_a_second_micro_batch_is_drawn_from_its_own_photos_codes():
    plain = {"model.generator.up_block": "plain", "optim.orthogonalise": False}
    one, two = (pair("cafegan-plus", micro_batches=n, **plain).product_gradients() for n in (1, 2))
    assert max(relative_errors(two, one).values()) < 1e-3


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("recipe", ["cafegan", "cafegan-plus", "dfgan-plus"])
def test_half_precision_is_close_to_float32(recipe, precision):
    gentle = {"loss.penalty_weight": 2, "loss.similarity_weight": 0, "optim.orthogonalise": False}
    half = pair(recipe, precision=precision, **gentle)
    for learner in (half.product.g, half.product.d):
        learner.scaler = torch.amp.GradScaler("cpu", 256, enabled=precision == "fp16")
    errors = relative_errors(half.product_gradients(), pair(recipe, **gentle).product_gradients())
    kinks = 2.5 if recipe == "cafegan-plus" else 1  # Rounding flips the ResNet's ReLUs too.
    assert 1e-5 < errors["d"] < {"bf16": 0.2, "fp16": 0.1}[precision]
    assert 1e-5 < errors["g"] < 0.3 * kinks


def test_orthogonalised_gradients_do_not_depend_on_the_loss_scale():
    def gradients(scale):
        both = pair("cafegan-plus")
        for learner in (both.product.g, both.product.d):
            learner.scaler = torch.amp.GradScaler("cpu", scale)
        return both.product_gradients()

    kernel = "g/up.1.convs.1.weight"
    torch.testing.assert_close(gradients(256)[kernel], gradients(1)[kernel])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["galip", "cafegan", "cafegan-plus", "dfgan", "dfgan-plus"])
def test_the_step_reads_no_value_back_and_has_far_fewer_operators(recipe):
    both = pair(recipe)
    product, textbook = both.product, both.textbook
    ours, theirs = count(lambda: product(both.batch)), count(lambda: textbook.step(both.inputs))
    assert 0 < ours.operators < 0.7 * theirs.operators
    with pytest.raises(RuntimeError, match="_local_scalar_dense"):
        count(lambda: product(both.batch)["loss/d"].item())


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


def test_clips_weights_bring_their_own_colour_statistics():
    def white(pretrained, preprocessing):
        config = ClipConfig(name="ViT-L-14", pretrained=pretrained, preprocessing=preprocessing)
        return VisionTower(toy.weights, toy.layout, config).colours.weight.sum(dim=0).tolist()

    toy = Clip(ClipConfig(name="toy", pretrained="random"))
    assert white("laion2b_s32b_b82k", "clip") == [1, 1, 1]
    assert white("laion2b_s32b_b82k", "openai") == white("datacomp_xl_s13b_b90k", "clip")
    assert white("datacomp_xl_s13b_b90k", "clip") == pytest.approx([1.9303, 2.0749, 2.1459], 1e-4)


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
