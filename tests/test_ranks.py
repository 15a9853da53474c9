"""Real process groups, under DDP and DeepSpeed."""

import json
import signal
import socket
import sys
from functools import cache

import psutil
import pytest
from forks import run_forked
from gradient_probe import RECIPES, gradients, ways
from helpers import (
    QUICK,
    ROOT,
    command,
    every_line_once,
    final_bytes,
    logged_steps,
    spawn,
    train,
    wait_until,
)
from safetensors.torch import load_file

from benchmarks.pair import CPU
from cafegan.ranks import Ranks
from cafegan.runs.folder import RunFolder

long, slow = pytest.mark.long, pytest.mark.slow
TRAIN = ROOT / "train.py"
DEEPSPEED = "--backend", "deepspeed"


def losses(run):
    return [row[key] for row in RunFolder(run).log.rows() for key in ("hinge/real", "loss/g")]


@pytest.mark.parametrize(
    ("ranks", "backends"),
    [
        (1, ["ddp"]),
        (2, ["ddp"]),
        pytest.param(2, ["compiled", "zero1", "zero2"], marks=slow),
        pytest.param(4, ["ddp"], marks=slow),
        pytest.param(1, ["compiled", "zero1", "zero2"], marks=long),
        pytest.param(4, ["compiled", "zero1", "zero2"], marks=long),
    ],
)
def test_ranks_micro_batches_and_backends_give_the_same_gradients(tmp_path, ranks, backends):
    if launched := (ranks, backends) != (1, ["ddp"]):
        run_forked(ROOT / "tests/gradient_probe.py", tmp_path, *backends, ranks=ranks)
    for way in ways(ranks, backends):
        found = load_file(tmp_path / str(way)) if launched else gradients(Ranks(CPU), *way)
        true = one_processs_gradients(*way[:2])
        assert found.keys() == true.keys()
        # One of the ResNet's ReLUs, rounded to its other side, moves G's gradient by some per cent.
        limit = 0.1 if way[0] == "cafegan-plus" else 2e-3
        for name, gradient in true.items():
            assert (found[name] - gradient).norm() < limit * gradient.norm(), (way, name)


@cache
def one_processs_gradients(recipe, group):
    return gradients(Ranks(CPU), recipe, group)


@pytest.mark.parametrize("recipe", RECIPES)
def test_another_group_gives_other_gradients(recipe):
    small, large = (one_processs_gradients(recipe, group) for group in (2, 8))
    assert max((small[name] - true).norm() / true.norm() for name, true in large.items()) > 0.2


@pytest.mark.xdist_group("watched")
class TestWatchedRanks:
    """They are launched as by a user whose default Accelerate config is for DeepSpeed."""

    @pytest.fixture(scope="class")
    @staticmethod
    def watched(tmp_path_factory, shapes):
        folder = tmp_path_factory.mktemp("watched")
        script = ROOT / "tests/watched_ranks.py", folder, shapes
        result = run_forked(*script, ranks=2, ACCELERATE_USE_DEEPSPEED="true")
        return folder, json.loads(result.stdout), result.stderr

    def test_accelerates_deepspeed_is_ignored(self, watched):
        assert "selects DEEPSPEED, which is ignored" in watched[2]

    def test_a_step_waits_only_for_its_two_gradient_reductions(self, watched):
        found = watched[1]
        assert found["plain"] == found["graphed"] == ["all_reduce"] * 2
        assert len(found["spanning"]) > 10

    def test_ranks_replay_graphs_and_one_ranks_fault_refuses_them_for_all(self, watched):
        folder, _, said = watched
        assert said.count("Using CUDA graphs") == said.count("Not using CUDA graphs") == 1
        assert final_bytes(folder / "graphed") == final_bytes(folder / "plain")
        assert final_bytes(folder / "refused") == final_bytes(folder / "plain")

    def test_ranks_that_do_not_average_are_stopped_before_the_first_step(self, watched):
        assert "do not average their gradients" in watched[1]["apart"]
        assert logged_steps(watched[0] / "apart") == []

    def test_weights_that_differ_are_not_saved(self, watched):
        assert "Rank 1's G differs from rank 0's at step 4" in watched[1]["drifted"]
        assert final_bytes(watched[0] / "drifted")[0] == 2


@pytest.mark.parametrize(
    ("ranks", "backend"),
    [
        pytest.param(2, DEEPSPEED, marks=slow),
        pytest.param(2, ("--recipe", "cafegan-plus"), marks=slow),
        pytest.param(2, ("--recipe", "cafegan-plus", *DEEPSPEED), marks=long),
        pytest.param(4, (), marks=long),
        pytest.param(4, (*DEEPSPEED, "--zero-stage", 1), marks=long),
    ],
)
def test_resuming_on_the_same_ranks_gives_the_same_bytes(tmp_path, shapes, ranks, backend):
    call = TRAIN, *QUICK, *backend, "--data", shapes, "--optim.beta1", 0.5
    call += "--run", tmp_path / "run", "--steps", 6
    run_forked(*call, "--checkpoint-every", 3, ranks=ranks)
    whole = final_bytes(tmp_path / "run")
    RunFolder(tmp_path / "run").checkpoints()[-1].delete()
    assert "steps 3 to 6" in run_forked(*call, ranks=ranks).stderr
    assert final_bytes(tmp_path / "run") == whole


@pytest.mark.parametrize(
    "stages",
    [
        pytest.param([(2, DEEPSPEED), (1, ("--backend", "ddp"))], marks=slow),
        pytest.param(
            [(2, ()), (1, ()), (4, ()), (4, DEEPSPEED), (1, DEEPSPEED), (2, ("--backend", "ddp"))],
            marks=long,
        ),
    ],
)
def test_a_run_moves_between_ranks_and_backends(tmp_path, shapes, stages):
    """Adam turns rounding into whole steps, so the rates are low: the losses then follow the
    samples, captions and noise, and any other batch would move them far more than 1e-3."""
    flags = *QUICK, "--optim.lr-g", 1e-6, "--optim.lr-d", 1e-6
    for number, (ranks, backend) in enumerate(stages, start=1):
        place = "--data", shapes, "--run", tmp_path / "moved", "--steps", 5 * number
        run_forked(TRAIN, *flags, *backend, *place, ranks=ranks)
    calm = train(tmp_path / "calm", shapes, *flags, "--steps", 5 * len(stages))
    assert every_line_once(tmp_path / "moved", 5 * len(stages))
    assert losses(tmp_path / "moved") == pytest.approx(losses(calm.path), abs=1e-4)
    assert min(abs(a - b) for a, b in zip(*[iter(losses(calm.path)[::2])] * 2, strict=False)) > 1e-4
    moved, expected = (
        load_file(RunFolder(run).checkpoints()[-1].path / "training.safetensors")
        for run in (tmp_path / "moved", calm.path)
    )
    assert moved.keys() == expected.keys()
    for name in ("g/updates", "d/exp_avg_sq/head.joint.weight", "g/exp_avg_sq/up.2.conv2.weight"):
        assert (moved[name] - expected[name]).norm() < 0.01 * expected[name].norm()


@slow
def test_torchrun_takes_the_runs_folder(tmp_path, shapes):
    flags = *QUICK, "--data", shapes, "--run-dir", tmp_path, "--steps", 1
    launcher = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2
    launcher += "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"
    assert spawn(*launcher, TRAIN, *flags, log=tmp_path / "log").wait(240) == 0
    assert "2 x cpu" in (tmp_path / "log").read_text()
    assert every_line_once(tmp_path, 1)


@slow
def test_a_signal_to_one_rank_stops_all_at_one_step(tmp_path, shapes):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    accelerate = sys.executable, "-m", "accelerate.commands.launch", "--main_process_port", port
    launcher = *accelerate, "--config_file", ROOT / "launch/many-gpus.yaml"
    run, log = tmp_path / "run", tmp_path / "log"
    flags = *QUICK, "--data", shapes, "--run", run, "--steps", 10**6
    process = spawn(*launcher, TRAIN, *flags, "--checkpoint-minutes", 0.01, log=log)
    try:
        wait_until(lambda: RunFolder(run).checkpoints())
        (second,) = (
            p for p in psutil.Process(process.pid).children() if p.environ()["RANK"] == "1"
        )
        second.send_signal(signal.SIGUSR2)
        process.wait(120)
    finally:
        process.terminate()
    assert "2 x cpu" in log.read_text()
    assert RunFolder(run).state()["state"] == "stopped"
    assert final_bytes(run)[0] == logged_steps(run)[-1]


@pytest.mark.parametrize("per_shard", [pytest.param(54, marks=long), pytest.param(25, marks=long)])
def test_few_and_uneven_shards_feed_four_ranks_and_their_workers(tmp_path, per_shard):
    sizes = "--train-samples", 54, "--test-samples", 7, "--samples-per-shard", per_shard
    command("prepare", "shapes", *sizes, "--out", tmp_path / "data")
    place = "--data", tmp_path / "data", "--run", tmp_path / "run", "--steps", 30
    scoring = "--eval-every", 30, "--eval-samples", 11
    run_forked(TRAIN, *QUICK, *place, *scoring, "--workers", 4, ranks=4)
    assert every_line_once(tmp_path / "run", 30)
    assert RunFolder(tmp_path / "run").checkpoints()[-1].scores["samples"] == 11
