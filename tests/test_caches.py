"""A cache that is cut, damaged, stale or deleted changes nothing."""

import os
import shutil
import tarfile

import numpy as np
import pytest
import torch
from forks import run_forked
from helpers import QUICK, ROOT, change_in_secret, final_bytes, train
from servers import http_server

from benchmarks.pair import CPU, configure
from cafegan.data import cache, shard_cache, shards
from cafegan.data.captions import CaptionCache
from cafegan.data.dataset import Dataset
from cafegan.data.index import Index
from cafegan.data.loader import Batches
from cafegan.errors import CafeganError, UserError
from cafegan.evaluation.passes import Passes
from cafegan.evaluation.reference import Reference
from cafegan.ranks import Ranks
from cafegan.training.progress import Progress


def flip(path):
    """In place, and sparing the end, so that only using the file can show it."""
    data = np.frombuffer(path.read_bytes(), np.uint8).copy()
    data[: len(data) // 2] ^= 1
    with path.open("r+b") as file:
        file.write(data)


def swap(path):
    """For a whole file of its kind, which was computed from something else."""
    others = sorted(set(path.parent.glob(f"*{path.suffix}")) - {path})
    path.write_bytes(others[0].read_bytes() if others else cache.sealed(b"other", "elsewhere"))


HARMS = {
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "flipped": flip,
    "swapped": swap,
    "deleted": lambda path: shutil.rmtree(path.parent, ignore_errors=True),
}
any_harm = pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CAFEGAN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def spoil(folder, pattern, harm):
    paths = sorted(folder.glob(pattern))
    assert paths
    for path in paths:
        harm(path)


def index_of(location, split="train"):
    return Index(Dataset.open(location).split(split))


def everything(index):
    return [(index.record(n), index.image(n), index.photo_ids[n]) for n in range(len(index))]


def filled(index):
    def encode(texts):
        return np.array([list(text.ljust(60).encode()) for text in texts], np.float32)

    captions = CaptionCache(index, "letters", encode)
    for shard in captions.missing_shards():
        captions.fill(shard, encode)
    return Batches(captions, configure("cafegan", "tiny", 8))


@any_harm
def test_a_harmed_index_is_rebuilt_at_the_start_and_in_use(harm, shapes, folder):
    expected = everything(live := index_of(shapes))
    for suffix in ("json", "jsonl", "npy"):
        spoil(folder, f"indexes/*.{suffix}", harm)
        assert everything(index_of(shapes)) == expected
        spoil(folder, f"indexes/*.{suffix}", harm)
        assert everything(live) == everything(Index(live.split)) == expected
        index_of(shapes)


@any_harm
@pytest.mark.parametrize("workers", [0, 1])
def test_harmed_embeddings_are_computed_again_in_mid_run(harm, workers, shapes, folder):
    batches = filled(index_of(shapes))
    expected = [batches[step] for step in range(7)]
    found = [next(stream := batches.stream(range(7), workers, CPU))]
    spoil(folder, "captions/*.f32", harm)
    for batch, right in zip([*found, *stream], expected, strict=True):
        assert all(map(torch.equal, batch, right))


def test_a_whole_cache_is_neither_computed_nor_read_through(shapes, monkeypatch):
    filled(index_of(shapes))
    monkeypatch.setattr(shards, "_scan", None)
    spans, span = [], cache.span
    monkeypatch.setattr(cache, "span", lambda *where: spans.append(where) or span(*where))
    assert CaptionCache(index_of(shapes), "letters").missing_shards() == []
    assert [size for _, _, size in spans] == [60 * 4 + cache.SEAL_BYTES] * 3


def test_a_cache_that_cannot_be_rebuilt_gives_an_error_to_save_on(shapes, folder, tmp_path):
    batches = filled(index := index_of(shutil.copytree(shapes, tmp_path / "data")))
    shutil.rmtree(folder)
    folder.write_text("a file in its place")
    assert isinstance(batches[0], CafeganError)
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(UserError, match="gone missing"):
        index.caption(0, 0)


@any_harm
def test_a_harmed_copy_of_a_shard_is_fetched_again(harm, shapes, folder, capsys):
    expected = everything(index_of(shapes))
    with http_server(shapes, ranges=False) as server:
        everything(index := index_of(f"{server.url}?token=s3cret"))
        spoil(folder, "shards/*.tar", harm)
        assert everything(index) == expected
    assert len(list(shard_cache._folder().glob("*.tar"))) == 3
    assert not capsys.readouterr().err
    for path in folder.glob("*/*"):
        assert b"s3cret" not in bytes(path) + path.read_bytes()


@pytest.mark.parametrize("served", [False, True])
def test_other_captions_under_the_same_size_and_date_are_noticed(served, tmp_path):
    (tmp_path / "0.png").write_bytes(b"unread")
    (tmp_path / "0.txt").write_text("a cat")
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        for name in ("0.png", "0.txt"):
            tar.add(tmp_path / name, name)
    with http_server(tmp_path) as server:
        location = f"{server.url if served else tmp_path}/0.tar"
        assert index_of(location).caption(0, 0) == "a cat"
        change_in_secret(tmp_path / "0.tar", b"a cat", b"a dog")
        assert index_of(location).caption(0, 0) == "a dog"


class Corners:
    identity, width, unrounded, passes = "corners", 12, False, 0

    def __call__(self, images):
        self.passes += 1
        return torch.stack([image[::8, ::8].flatten().exp() for image in images])


@any_harm
def test_harmed_statistics_and_features_are_measured_again_to_the_bit(harm, shapes, folder):
    reference, network = Reference(index_of(shapes, "test"), 16), Corners()
    passes = Passes.on(Ranks(CPU), 4)

    def measured():
        gaussian = reference.statistics("fid-standard", network, 1, passes).gaussian
        return gaussian.mean, gaussian.covariance, reference.features("kid", network, passes)

    expected = measured()
    for pattern in ("statistics/*", "features/*", "[sf]*/*"):
        spoil(folder, pattern, harm)
        assert all(map(torch.equal, measured(), expected))
    network.passes = 0
    assert all(map(torch.equal, measured(), expected))
    assert network.passes == 0


def test_what_a_killed_writer_left_in_the_cache_is_cleared(shapes, folder):
    (folder / "indexes").mkdir(parents=True)
    for name in (".old.partial", ".new.partial"):
        (folder / "indexes" / name).touch()
    os.utime(folder / "indexes/.old.partial", (0, 0))
    index_of(shapes)
    assert [path.name for path in folder.glob("indexes/.*")] == [".new.partial"]


def test_a_run_on_a_damaged_and_vanishing_cache_gives_the_same_weights(
    shapes, trained, folder, tmp_path, monkeypatch, capsys
):
    def log_and_harm(*arguments):
        shutil.rmtree(folder, ignore_errors=True)
        return log(*arguments)

    run, log = train(tmp_path / "run", shapes, *QUICK, "--steps", 1).path, Progress.log
    spoil(folder, "*/*", flip)
    monkeypatch.setattr(Progress, "log", log_and_harm)
    train(run, shapes, "--steps", 6, "--workers", 1)
    assert "computed again" in capsys.readouterr().err
    assert final_bytes(run) == final_bytes(trained)


def test_embeddings_that_other_threads_rounded_are_not_used(shapes, folder, tmp_path, monkeypatch):
    for threads in (1, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
        train(tmp_path / str(threads), shapes, *QUICK, "--steps", 0)
        assert len(list(folder.glob("captions/*"))) == 3 * threads


@pytest.mark.long
def test_two_ranks_mend_a_cache_together(shapes, folder, tmp_path):
    flags = *QUICK, "--data", shapes, "--steps", 4, "--workers", 1
    run_forked(ROOT / "train.py", *flags, "--run", tmp_path / "calm", ranks=2)
    spoil(folder, "captions/*", flip)
    spoil(folder, "indexes/*.jsonl", flip)
    said = run_forked(ROOT / "train.py", *flags, "--run", tmp_path / "run", ranks=2).stderr
    assert "computed again" in said
    assert final_bytes(tmp_path / "run") == final_bytes(tmp_path / "calm")
