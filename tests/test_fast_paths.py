"""A fast path is used only if it is right and quicker. Its clock is scripted, and all else real."""

from itertools import count

import pytest
import recorded_graphs
import torch
from helpers import QUICK, command, final_bytes, gap, train

import cafegan
from benchmarks.pair import Pair, as_on_a_gpu, configure, relative_errors
from cafegan import graphs
from cafegan.data.loader import Batch
from cafegan.models import recomputing
from cafegan.training import fast_paths, losses, trials
from cafegan.training.fast_paths import Compiled, Graphed
from cafegan.training.trials import COMPILED, GRAPHED, Trials, wanted_paths

SMALL = {
    "model.clip.name": "toy",
    "model.clip.pretrained": "random",
    "model.generator.channels": [8, 8],
    "model.generator.resolutions": [16, 32],
    "batch_norm_group": 2,
}


def pair(recipe="cafegan", **settings):
    return Pair(configure(recipe, "tiny", 4, **SMALL | settings))


@pytest.fixture
def gpu(monkeypatch):
    """Graphs can be recorded, and each path that is timed is quicker than the one before."""
    monkeypatch.setattr(graphs, "Recorder", recorded_graphs.Recorder)
    monkeypatch.setattr(graphs, "can_record", lambda device: True)
    time_with(monkeypatch, (0.9**n for n in count()))
    with as_on_a_gpu():
        yield


@pytest.fixture
def compiler(monkeypatch):
    """Only the 32 px maps count as large, and the backend is the test's to choose."""
    torch.compiler.reset()
    monkeypatch.setattr(recomputing, "LARGEST_PLAIN_SAMPLE", 16 * 16 * 16)
    return lambda backend: monkeypatch.setattr(fast_paths, "COMPILER", backend)


def time_with(monkeypatch, seconds):
    for module in (graphs, trials):
        monkeypatch.setattr(module, "best_seconds", lambda *_: next(seconds))


def tried(both, capsys):
    before = [weight.clone() for weight in both.product.g.parameters]
    (chosen := Trials(both.product, 0))(both.batch)
    assert all(map(torch.equal, before, both.product.g.parameters))
    assert (both.product.path is both.product) == (not chosen.in_use)
    return chosen.in_use, capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        ("--recipe", "cafegan", "--micro-batches", 2, "--batch-norm-group", 2),
        ("--recipe", "cafegan-plus"),
        ("--recipe", "dfgan-plus"),
        pytest.param(("--recipe", "galip", "--precision", "bf16"), marks=pytest.mark.slow),
        pytest.param(("--precision", "fp16", "--steps", 12), marks=pytest.mark.slow),
    ],
)
def test_a_run_in_graphs_ends_with_the_plain_runs_bytes(gpu, tmp_path, shapes, capsys, flags):
    flags = *QUICK, "--steps", 4, *flags
    plain = train(tmp_path / "plain", shapes, *flags, "--cuda-graph", "false")
    assert "graph" not in capsys.readouterr().err.replace(str(tmp_path), "")
    graphed = train(tmp_path / "graphed", shapes, *flags)
    assert capsys.readouterr().err.count("Using CUDA graphs") == 1
    assert final_bytes(graphed.path) == final_bytes(plain.path)
    assert graphed.log.rows()[-1]["loss/g"] == plain.log.rows()[-1]["loss/g"]


def test_a_slow_graph_is_refused(gpu, monkeypatch, capsys):
    time_with(monkeypatch, iter([1.0, 0.99]))
    in_use, said = tried(pair(), capsys)
    assert in_use == ()
    assert "Using the plain step" in said and "CUDA graphs 990.0 ms" in said


@pytest.mark.parametrize("stale", ["noise", "weight"])
def test_a_graph_that_has_a_value_built_in_is_refused(gpu, monkeypatch, capsys, stale):
    def through_python(x):
        return torch.from_numpy(x.detach().numpy().copy())

    both = pair()
    stem = both.product.networks.generator.stem
    if stale == "noise":
        stem.register_forward_pre_hook(lambda _, inputs: through_python(inputs[0]))
    else:
        stem.register_forward_hook(lambda _, inputs, out: out + 30 * through_python(stem.bias))
    in_use, said = tried(both, capsys)
    assert in_use == ()
    assert "Not using CUDA graphs, which gave gradients" in said


def test_a_graph_that_cannot_be_recorded_is_refused_with_its_error(gpu, monkeypatch, capsys):
    penalty = losses.gradient_penalty
    monkeypatch.setattr(losses, "gradient_penalty", lambda *a: (p := penalty(*a)) * (p.item() >= 0))
    in_use, said = tried(both := pair(), capsys)
    assert in_use == ()
    assert "which failed. RuntimeError: operation not permitted when stream is capturing" in said
    assert max(relative_errors(both.product_gradients(), pair().product_gradients()).values()) == 0


def wrong(graph, inputs):
    return lambda *given: tuple(1.5 * result for result in graph(*given))


def failing(graph, inputs):
    raise RuntimeError("no kernel for this card")


def failing_backwards(graph, inputs):
    from functorch.compile import nop
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(fw_compiler=nop, bw_compiler=failing)(graph, inputs)


@pytest.mark.parametrize(
    ("backend", "reason"),
    [(wrong, "% off"), (failing, "no kernel for"), (failing_backwards, "no kernel for")],
)
def test_a_wrong_or_failing_compiler_is_refused_and_the_graph_kept(
    gpu, compiler, capsys, backend, reason
):
    compiler(backend)
    in_use, said = tried(pair(compile=True), capsys)
    assert in_use == (GRAPHED,)
    assert reason in said.partition("Not using compiled kernels")[2]


@pytest.mark.parametrize(
    ("seconds", "best"),
    [
        ([4, 3, 2, 1, 1], (COMPILED, GRAPHED)),
        ([4, 5, 2, 3, 2], (GRAPHED,)),
        ([4, 2, 3, 3, 2], (COMPILED,)),
        ([4, 5, 5, 5], ()),
    ],
)
def test_the_quickest_right_path_is_used(gpu, compiler, monkeypatch, capsys, seconds, best):
    compiler("eager")
    time_with(monkeypatch, iter(seconds))
    in_use, said = tried(both := pair(compile=True), capsys)
    assert in_use == best, said
    assert isinstance(both.product.path, Graphed) == (GRAPHED in best)
    assert (
        max(relative_errors(both.product_gradients(), pair().product_gradients()).values()) < 1e-3
    )


@pytest.mark.parametrize("recipe", ["cafegan", "cafegan-plus", "dfgan-plus"])
def test_compiled_kernels_have_no_graph_break_and_the_same_gradients(compiler, recipe):
    compiler("aot_eager")
    compiled, before = pair(recipe), torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled.product.path = Compiled(compiled.product)
    gradients = compiled.product_gradients()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled.product(Batch(*(part.flip(0) for part in compiled.batch)))
    assert max(relative_errors(gradients, pair(recipe).product_gradients()).values()) < 1e-3


def test_only_a_long_run_on_cuda_compiles_unasked_and_a_flag_turns_each_path_off():
    def wanted(device, steps, **settings):
        step = pair(**{"compile": None} | settings).product
        step.device = torch.device(device)
        return wanted_paths(step, steps)

    assert wanted("cuda", 2000) == (COMPILED, GRAPHED)
    assert wanted("cuda", 1999) == wanted("cuda", 10**6, compile=False) == (GRAPHED,)
    assert wanted("cuda", 10**6, cuda_graph=False) == wanted("cpu", 1, compile=True) == (COMPILED,)
    assert wanted("cpu", 10**6) == ()


def test_sampling_replays_graphs_that_draw_the_same_pictures(gpu, trained, capsys):
    prompts = [f"a red circle {'and ' * n}a square" for n in range(5)]
    replaying, plain = cafegan.load(trained), cafegan.load(trained, cuda_graph=False)
    for seed, prompt in enumerate(prompts):
        assert gap(replaying.generate(prompt, seed)[0], plain.generate(prompt, seed)[0]) <= 1
    assert capsys.readouterr().err.count("uses a CUDA graph") == 2


def test_scoring_replays_a_graph_and_gives_the_same_score(gpu, trained, shapes, tmp_path, capsys):
    assert command("export", trained, "--out", tmp_path / "model") == 0
    flags = tmp_path / "model", "--data", shapes, "--metrics", "clipsim", "--samples", 4
    outputs = []
    for allowed in ("true", "false"):
        capsys.readouterr()
        assert command("evaluate", *flags, "--batch-size", 1, "--cuda-graph", allowed) == 0
        outputs.append(capsys.readouterr())
    assert ["uses a CUDA graph" in output.err for output in outputs] == [True, False]
    assert outputs[0].out == outputs[1].out


@pytest.mark.parametrize(
    ("function", "seconds", "reason"),
    [
        (lambda x: 2 * torch.from_numpy(x.numpy().copy()), [2, 1], "gave another result"),
        (lambda x: x * (2 + 0 * x.sum().item()), [2, 1], "not permitted"),
        (lambda x: 2 * x, [1, 2], "was no quicker"),
    ],
)
def test_a_wrong_failing_or_slow_drawing_graph_is_refused(
    gpu, monkeypatch, capsys, function, seconds, reason
):
    time_with(monkeypatch, iter(seconds))
    doubled = graphs.Replayed("It", function, torch.device("cpu"))
    assert [float(doubled(torch.tensor([n + 1.0]))) for n in range(5)] == [2, 4, 6, 8, 10]
    assert reason in capsys.readouterr().err
