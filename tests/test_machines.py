"""What other people's machines, filesystems and launchers do."""

import errno
import fcntl
import os
import shutil
import socket
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from filelock import Timeout
from helpers import QUICK, command, final_bytes, refusal, spawn, train, wait_until
from torch.distributed.run import get_args_parser

from cafegan import devices, launchers, locks, ranks
from cafegan.cli.arguments import OTHER_SPELLINGS
from cafegan.config.settings import FIELDS, flag
from cafegan.data import captions, loader, shard_cache
from cafegan.data.dataset import Dataset
from cafegan.data.index import Index
from cafegan.errors import UserError
from cafegan.runs.folder import RunFolder

CPU = torch.device("cpu")


@pytest.fixture
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize("start", [("train",), ("doctor",), ("submit", "--local")])
@pytest.mark.parametrize("size", ["paper", "small"])
def test_a_large_run_never_starts_on_a_cpu_unasked(no_gpu, shapes, tmp_path, capsys, start, size):
    message = refusal(capsys, *start, "--data", shapes, "--size", size, "--batch-size", 4)
    assert f"A {size} run needs a GPU" in message and "--device cpu" in message
    assert not list(tmp_path.iterdir())


def test_the_cause_of_a_missing_gpu_is_named(no_gpu, monkeypatch):
    old = RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")
    monkeypatch.setattr(torch.cuda, "init", raising(old))
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    assert "driver is too old" in devices.why_no_gpu()
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    assert "built without CUDA" in devices.why_no_gpu()
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_PARTITION", "short")
    assert "no GPU, in the partition short" in devices.why_no_gpu()


def test_a_card_that_this_torch_has_no_kernels_for_is_named(monkeypatch):
    error = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    monkeypatch.setattr(torch, "ones", raising(error))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla V100")
    with pytest.raises(UserError, match=r"no kernels for the Tesla V100\. Install a build"):
        devices.check_kernels(CPU)


def test_ranks_may_each_see_one_gpu_if_it_is_their_own(monkeypatch):
    def join(*cards):
        monkeypatch.setattr(ranks.Ranks, "gather", lambda self, own: list(cards))
        return ranks.Ranks.join("cuda", ranks.PATIENCE)

    two = SimpleNamespace(num_processes=2, process_index=1, device=torch.device("cuda", 0))
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(ranks.dist, "new_group", lambda **_: None)
    monkeypatch.setattr(ranks, "Accelerator", lambda **_: two)
    for name in ("check_kernels", "gpu_identity", "check_cuda_p2p_ib_support"):
        monkeypatch.setattr(ranks, name, lambda *_: True)
    assert join("first", "second").count == 2
    with pytest.raises(UserError, match=r"2 ranks have 1 GPU"):
        join("first", "first")


@pytest.mark.parametrize(
    ("nccl", "gloo"), [("ib", "ib0"), ("=ib1", "ib1"), ("^docker,eth", "ib0"), (None, "eth0")]
)
def test_gloo_takes_nccls_interface_or_the_one_towards_rank_0(monkeypatch, nccl, gloo):
    own = {"lo": "127.0.0.1", "docker0": "a", "eth0": "b", "ib0": "c", "ib1": "d"}
    cards = {n: [SimpleNamespace(family=socket.AF_INET, address=a)] for n, a in own.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: cards)
    monkeypatch.setattr(launchers, "_address_towards", lambda host: "b")
    variables = {"WORLD_SIZE": "2"} | ({"NCCL_SOCKET_IFNAME": nccl} if nccl else {})
    monkeypatch.setattr(os, "environ", variables)
    launchers.choose_gloo_interface()
    assert variables["GLOO_SOCKET_IFNAME"] == gloo


def test_each_setting_has_a_spelling_that_torchrun_passes_on():
    theirs = get_args_parser()
    for name in FIELDS:
        spelling = OTHER_SPELLINGS.get(name, [flag(name)])[-1]
        assert theirs.parse_args(["train.py", spelling, "x"]).training_script_args == [
            spelling,
            "x",
        ]


@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes in /proc")
def test_a_photo_costs_its_own_bytes_whatever_the_block_size(shapes, monkeypatch):
    def read_so_far():
        with open("/proc/thread-self/io") as counts:  # noqa: PTH123
            return int(counts.readline().split()[1])

    index, plain = Index(Dataset.open(shapes).split("train")), Path.open
    index.image(0)
    monkeypatch.setattr(Path, "open", lambda path, mode: plain(path, mode, buffering=4 * 2**20))
    before = read_so_far()
    photos = sum(len(index.image(sample)) for sample in range(len(index)))
    assert photos <= read_so_far() - before <= 2 * photos


@pytest.mark.parametrize("number", [errno.ENOLCK, 524])
def test_a_filesystem_without_flock_trains_and_keeps_a_second_writer_out(
    number, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(fcntl, "flock", raising(OSError(number, "no locks")))
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.6)
    sizes = "--train-samples", 4, "--test-samples", 0
    assert command("prepare", "shapes", *sizes, "--out", tmp_path / "data") == 0
    run = train(tmp_path / "run", tmp_path / "data", *QUICK, "--steps", 1)
    with run.hold():
        assert "Another live process" in refusal(capsys, "train", "--run", run.path)


def test_a_killed_holders_lease_runs_out(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", raising(OSError(errno.ENOLCK, "no locks")))
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)
    holding = "l = filelock.SoftFileLease(sys.argv[1], lease_duration=1.0); l.acquire()"
    code = f"import filelock, sys, time; {holding}; time.sleep(60)"
    holder = spawn(sys.executable, "-c", code, tmp_path / "a-lease.lock", log=tmp_path / "log")
    try:
        wait_until((tmp_path / "a-lease.lock").exists)
        with pytest.raises(Timeout), locks.locked(tmp_path / "a.lock"):
            pass
    finally:
        holder.kill()
    with locks.locked(tmp_path / "a.lock"):
        assert holder.wait() != 0


def test_a_cache_in_the_home_folder_is_bounded(shapes, tmp_path, monkeypatch):
    assert shard_cache.most_bytes() == 50e9
    for name in ("CAFEGAN_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert shard_cache.most_bytes() == 5e9
    monkeypatch.setattr(captions, "GIGABYTES_AT_HOME", 1e-6)
    run = train(tmp_path / "run", shapes, *QUICK, "--steps", 6)
    assert {path.parent for path in tmp_path.rglob("*.f32")} == {run.caption_folder}
    monkeypatch.setenv("CAFEGAN_CACHE", str(tmp_path / "roomy"))
    roomy = train(tmp_path / "other", shapes, *QUICK, "--steps", 6)
    assert final_bytes(run.path) == final_bytes(roomy.path)


def test_a_full_quota_is_named(shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "fsync", raising(OSError(errno.EDQUOT, "Disk quota exceeded")))
    flags = *QUICK, "--data", shapes, "--run", tmp_path
    assert "Free some of your quota" in refusal(capsys, "train", *flags, status=1)


def test_no_step_waits_for_an_fsync(shapes, tmp_path, monkeypatch):
    run, fsync, logged = RunFolder(tmp_path / "run"), os.fsync, []

    def watched(descriptor):
        if threading.current_thread() is threading.main_thread():
            logged.append(len(run.log.rows()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", watched)
    monkeypatch.setattr("cafegan.training.progress.SECONDS_BETWEEN_STATES", 0)
    train(run.path, shapes, *QUICK, "--steps", 6)
    assert set(logged) == {0, 6}


def test_batches_avoid_a_small_shared_memory(shapes, trained, tmp_path, monkeypatch):
    usage, shared, move = shutil.disk_usage, [], loader.Batch.to
    small = SimpleNamespace(free=10_000)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda p: small if p == loader.SHARED_MEMORY else usage(p)
    )
    monkeypatch.setattr(
        loader.Batch,
        "to",
        lambda batch, to: shared.append(batch.pixels.is_shared()) or move(batch, to),
    )
    run = train(tmp_path / "run", shapes, *QUICK, "--steps", 6, "--workers", 1)
    assert shared == [False] * 6
    assert final_bytes(run.path) == final_bytes(trained)


def test_slurms_memory_limit_counts(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    assert devices.memory_bytes(CPU) == 400 * 2**20
