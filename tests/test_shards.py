"""Other tools' shards, here and on servers."""

import errno
import gzip
import io
import json
import os
import pickle
import shutil
import subprocess
import tarfile
import threading
from itertools import cycle, repeat
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from forks import run_forked
from helpers import (
    QUICK,
    ROOT,
    change_in_secret,
    command,
    encoded,
    final_bytes,
    refusal,
    train,
    wait_until,
    words,
)
from PIL import Image, ImageOps
from servers import http_server, minio, needs_minio

from benchmarks.pair import configure
from cafegan.data import remote, shard_cache, shards, streams
from cafegan.data.captions import CaptionCache
from cafegan.data.dataset import Dataset
from cafegan.data.index import Index
from cafegan.data.loader import Batches
from cafegan.data.sources.shapes import list_shapes
from cafegan.errors import CafeganError, UserError
from cafegan.runs.settings import settings_for_run

SIX_STEPS = *QUICK, "--steps", 6


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            data = data.encode() if isinstance(data, str) else data
            (header := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return path


def picture(number):
    return encoded(Image.new("RGB", (80, 80), (number,) * 3))


def numbered(numbers):
    return {f"{n}.{k}": v for n in numbers for k, v in (("png", picture(n)), ("txt", str(n)))}


@pytest.fixture
def foreign(tmp_path):
    for shard in range(3):
        write_tar(tmp_path / f"foreign/{shard:05d}.tar", numbered(range(8 * shard, 8 * shard + 8)))
    (tmp_path / "foreign/00000_stats.json").write_text("{}")
    return tmp_path / "foreign"


def index_of(location, split="train"):
    return Index(Dataset.open(location).split(split))


def read_all(location):
    index = index_of(location)
    found = [(index.picture(n)[1].getpixel((0, 0))[0], index.record(n)) for n in range(len(index))]
    return {number: record["captions"] for number, record in found}


def test_folders_globs_braces_and_gzip_name_the_same_data(foreign):
    whole = index_of(foreign).split
    assert whole.samples == 24
    (foreign / "00001.tar").write_bytes(gzip.compress((foreign / "00001.tar").read_bytes()))
    for pattern in ("", "*", "0000?.tar", "{00000..00002}.tar", "{00000,00001,0*2}.tar"):
        assert index_of(foreign / pattern).split.fingerprint == whole.fingerprint
    assert read_all(foreign) == {n: [str(n)] for n in range(24)}


def test_shards_that_are_named_as_held_out_are_not_trained_on(foreign, shapes):
    (foreign / "00002.tar").rename(foreign / "val-0.tar")
    assert [len(index_of(foreign, split)) for split in ("train", "test")] == [16, 8]
    assert len(index_of(foreign / "val-*")) == 8
    assert index_of(shapes / "*.tar").split.fingerprint == index_of(shapes).split.fingerprint


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (("my_test/train-0.tar", "my_test/test-0.tar"), "my_test"),
        (("train_val [1]/train-0.tar", "train_val [1]/val-0.tar"), "train_val [1]/*.tar"),
        (("train/a/0.tar", "val/a/0.tar"), "**/*.tar"),
        (("Train/0.tar", "Validation/0.tar"), ""),
        (("test_run_train.tar", "test_run_test.tar"), "test_run_{train,test}.tar"),
    ],
)
def test_only_the_words_that_differ_name_a_split(names, pattern, tmp_path):
    for number, name in enumerate(names):
        write_tar(tmp_path / name, numbered([number]))
    (tmp_path / "dataset.json").write_text('{"from": "another tool"}')
    found = [index_of(tmp_path / pattern, split).shard_captions(0) for split in ("train", "test")]
    assert found == [["0"], ["1"]]


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("pwned",)


def test_each_picture_finds_its_own_captions_and_nothing_is_unpickled(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    members = {
        **{"a.1.png": picture(1), "a.2.PNG": picture(2), "a.2.txt": "007", "a.1.txt": "NA"},
        **{"b.image.png": picture(3), "b.caption.txt": "\ufeffone\r\n\r\ntwo\r\n"},
        **{"c.png": picture(4), "c.mask.png": picture(0), "c.json": '{"caption": "from json"}'},
        **{"d.png": picture(5), "d.txt": "one\nline", "d.json": '{"caption": "one\\nline"}'},
        **{"e.png": picture(6), "e.txt": "new", "e.json": '{"caption": "old"}'},
        **{"x/f.png": picture(7), "x/f.txt": "x", "y/f.png": picture(8), "y/f.txt": "y"},
        **{"x/f.json": "[broken", "x/._f.png": b"fork", "x/f.pkl": pickle.dumps(Bomb())},
        **{"g.1.png": picture(9), "g.1.txt": "own", "g.2.txt": "an orphan", "g.3.png": picture(0)},
        **{"h.png": picture(10), "h.txt": "a dog", "h.url.txt": "http://dog"},
        **{"i.img.png": picture(11), "i.mask.png": picture(0), "i.txt": "bare key"},
        **{"j.png": picture(12), "j.json": '{"captions": null, "text": "last"}'},
        **{"k.1.png": picture(0), "k.2.txt": "another's"},
        **{"bare.png": picture(9), "lone.txt": "no picture"},
    }
    captions = ["NA"], ["007"], ["one", "two"], ["from json"], ["one line"], ["new"], ["x"], ["y"]
    captions += ["own"], ["a dog"], ["bare key"], ["last"]
    assert read_all(write_tar(tmp_path / "odd.tar", members)) == dict(enumerate(captions, start=1))
    assert "3 with no caption; 2 with no picture" in capsys.readouterr().err
    assert not Path("pwned").exists()


def test_white_bars_are_cut_off_and_nothing_else_is(tmp_path):
    photo, about = Image.new("RGB", (400, 200), "red"), {"original_width": 400}
    versions = ImageOps.pad(photo, (256, 256), color="white"), ImageOps.fit(photo, (256, 256))
    members = {f"{n}.jpg": encoded(image, "JPEG") for n, image in enumerate(versions)}
    members |= {
        f"{n}.json": json.dumps(about | {"original_height": 200, "text": "a"}) for n in "01"
    }
    index = index_of(write_tar(tmp_path / "padded.tar", members))
    assert [index.picture(n)[1].size for n in range(2)] == [(256, 128), (256, 256)]


@pytest.mark.parametrize("harm", ["missing", "empty", "in a member", "at a header", "gzip", "hole"])
def test_a_missing_or_cut_shard_is_named_before_training(harm, foreign, tmp_path, capsys):
    data = (path := foreign / "00001.tar").read_bytes()
    harmed = {
        "empty": b"",
        "in a member": data[:2600],
        "at a header": data[:4096],
        "gzip": gzip.compress(data)[:-9],
        "hole": data[:4096] + bytes(1024) + data[5120:],
    }
    path.unlink() if harm == "missing" else path.write_bytes(harmed[harm])
    flags = *SIX_STEPS, "--run", tmp_path / "run", "--data", foreign / "{00000..00002}.tar"
    message = refusal(capsys, "train", *flags)
    assert f"{path} {'does not exist' if harm == 'missing' else 'is cut short'}" in message


def test_what_is_no_dataset_is_refused_with_its_cause(tmp_path, capsys):
    (header := tarfile.TarInfo("huge.jpg")).size = 2**32
    (tmp_path / "huge.tar").write_bytes(header.tobuf())
    (tmp_path / "table.csv").write_text("a,b\n" * 500)
    (tmp_path / "empty").mkdir()
    write_tar(tmp_path / "bare.tar", {"0.png": picture(0)})
    causes = {
        tmp_path / "huge.tar": "'huge.jpg' in",
        tmp_path / "table.csv": "not a tar archive",
        tmp_path / "empty": "no .tar shards",
        tmp_path / "bare.tar": "1 with no caption",
        tmp_path / "x*.tar": "No .tar shard matches",
        tmp_path / "{0..1.tar": "braces",
        tmp_path / "{0..999999999}.tar": "over 200,000 shards",
        f"pipe:touch {tmp_path}/pwned": "cannot come from 'pipe:'",
        "~nobody-here/0.tar": "does not exist",
        "http://me:secret@127.0.0.1/0.tar": "netrc",
    }
    for location, cause in causes.items():
        assert cause in refusal(
            capsys, "train", *QUICK, "--run", tmp_path / "run", "--data", location
        )
    assert not (tmp_path / "pwned").exists()


def test_real_foreign_shards(shared, tmp_path, capsys):
    folder, flags = shared("data/foreign-shards"), (*QUICK, "--batch-size", 2, "--steps", 2)
    train(tmp_path / "run", folder / "gzipped.tar", *flags, "--eval-every", 1)
    assert "FID is skipped" in capsys.readouterr().err
    assert "no caption" in refusal(capsys, "train", *flags, "--data", folder / "captionless.tar")


def test_held_out_shards_give_a_score(foreign, tmp_path):
    held_out = "--eval-data", foreign / "00002.tar", "--eval-every", 1, "--eval-samples", 2
    run = train(tmp_path / "run", foreign / "0000{0,1}.tar", *QUICK, "--steps", 1, *held_out)
    assert run.checkpoints()[-1].scores["protocols"]["fid-galip"]["real"]["photos"] == 8


def test_a_resume_names_the_shard_that_has_changed_or_gone(foreign, tmp_path, capsys):
    run = train(tmp_path / "run", foreign, *QUICK, "--steps", 1).path
    kept = (foreign / "00001.tar").rename(tmp_path / "kept")
    assert "00001.tar is missing" in refusal(capsys, "train", "--run", run, "--steps", 2)
    write_tar(foreign / "00001.tar", numbered(range(50, 58)))
    assert "00001.tar is new or has changed" in refusal(capsys, "train", "--run", run)
    kept.replace(foreign / "00001.tar")
    assert command("train", "--run", run, "--steps", 2) == 0


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_change_that_no_stamp_shows_stops_the_run_before_it_is_used(ranks, foreign, tmp_path):
    flags = *SIX_STEPS, "--data", foreign, "--workers", 1

    def launch(run):
        return run_forked(
            ROOT / "train.py", *flags, "--run", tmp_path / run, ranks=ranks, check=False
        )

    assert launch("calm").returncode == 0
    config = settings_for_run({"run": tmp_path / "calm"})
    sample = int(Batches(CaptionCache(index_of(foreign), ""), config).plan(3).samples[-1])
    shard, original = foreign / f"{sample // 8:05d}.tar", picture(sample)
    known = shards.find_shard(str(shard))
    change_in_secret(shard, original, original[::-1])
    rotten = known.model_copy(update={"stamp": streams.stamp_of(str(shard))})
    with patch.object(shards, "_scan", return_value=SimpleNamespace(shard=rotten)):
        shards.find_shard(str(shard))  # As when a disk rots, the index stays in force.
    stopped = launch("run")
    assert f"cafegan: The shard {shard} has changed" in stopped.stderr
    assert ranks == 2 or "Traceback" not in stopped.stderr
    assert final_bytes(tmp_path / "run")[0] == 3
    change_in_secret(shard, original[::-1], original)
    assert launch("run").returncode == 0
    assert final_bytes(tmp_path / "run") == final_bytes(tmp_path / "calm")


def test_an_undecodable_picture_is_reported_and_replaced_alike_on_any_ranks(tmp_path, capsys):
    shard = write_tar(tmp_path / "0.tar", numbered(range(8)) | {"5.png": picture(5)[:70]})
    captions, config = CaptionCache(index_of(shard), "numbers"), configure("cafegan", "tiny", 8)
    captions.fill(0, lambda texts: np.array(texts, np.float32)[:, None])
    whole = Batches(captions, config)[0]
    assert whole.pixels[:, 0, 0, 0].tolist() == whole.text.flatten().tolist()
    assert sorted(whole.text.flatten().tolist()) == [0, 1, 2, 3, 4, 6, 6, 7]
    slices = [Batches(captions, config, rank, 4)[0] for rank in range(4)]
    assert all(
        torch.equal(torch.cat(parts), one) for one, *parts in zip(whole, *slices, strict=True)
    )
    assert capsys.readouterr().err.count(f"Cannot use '5' in {shard}") == 1
    assert final_bytes(train(tmp_path / "run", shard, *QUICK, "--steps", 3).path)[0] == 3
    ruined = write_tar(tmp_path / "1.tar", {"0.png": b"no", "0.txt": "a"})
    with pytest.raises(UserError, match="in a row"):
        index_of(ruined).picture(0)


@pytest.fixture
def small_cache(tmp_path, shapes, monkeypatch):
    """Room for one of the shapes' large shards, and patience for tenths of a second."""
    most = 1.5 * (shapes / "train-000000.tar").stat().st_size
    monkeypatch.setenv("CAFEGAN_SHARD_CACHE", str(tmp_path))
    monkeypatch.setenv("CAFEGAN_SHARD_CACHE_GB", str(most / 1e9))
    monkeypatch.setattr(remote, "SECONDS_OF_SILENCE", 0.3)
    monkeypatch.setattr(streams, "PAUSES", (0,) * 6)
    yield tmp_path / "cafegan-shards"
    settle()
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "cafegan-shards").iterdir()) <= most


def settle():
    wait_until(lambda: shard_cache.FETCHER not in [thread.name for thread in threading.enumerate()])


@pytest.mark.parametrize(("ranges", "workers"), [(True, 2), (False, 0)])
def test_a_bad_server_gives_the_weights_of_a_disk(
    ranges, workers, shapes, trained, small_cache, tmp_path
):
    faults = cycle(["drop", None, "busy", None, "drop", "stall", None, None, None])
    with http_server(shapes.parent, faults, ranges) as server:
        data = f"{server.url}/shapes?token=secret"
        run = train(tmp_path / "run", data, *QUICK, "--steps", 3, "--workers", workers)
        train(run.path, f"{server.url}/shapes/train-{{000000..000002}}.tar", "--steps", 6)
        settle()
    assert final_bytes(run.path) == final_bytes(trained)
    assert server.asked[0] == "/shapes/dataset.json?token=secret"


def test_a_token_in_a_url_reaches_no_page_and_no_message(shapes, tmp_path, capsys):
    with http_server(shapes) as server:
        run = train(tmp_path / "run", f"{server.url}/?token=s3cret", *QUICK, "--steps", 1)
        said = capsys.readouterr().err
        said += refusal(capsys, "inspect", f"{server.url}/absent.tar?token=s3cret")
        settle()
    assert "absent.tar does not exist" in said
    assert run.checkpoints()[-1].config.public()["data"] == f"{server.url}/"
    assert "s3cret" not in said + run.report_file.read_text()


@needs_minio
def test_s3_gives_the_weights_of_a_disk(
    shapes, trained, small_cache, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(remote, "SECONDS_OF_SILENCE", 10)
    with minio(tmp_path) as s3:
        s3.create_bucket(Bucket="data")
        for path in shapes.iterdir():
            s3.upload_file(path, "data", f"my shapes/{path.name}")
        run = train(tmp_path / "run", "s3://data/my shapes", *QUICK, "--steps", 3, "--workers", 1)
        train(run.path, "s3://data/my shapes/train-*.tar", "--steps", 6, "--workers", 0)
        assert final_bytes(run.path) == final_bytes(trained)
        assert "does not exist" in refusal(capsys, "inspect", "s3://data/{0..1}.tar")
        settle()
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-secret")
        remote._s3.cache_clear()
        assert "AWS credentials" in refusal(capsys, "inspect", "s3://data/my shapes")


def test_the_cache_serves_its_copies_and_replaces_only_idle_ones(shapes, small_cache):
    with http_server(shapes) as server:
        index = index_of(server.url)
        first, second = (small_cache / f"{shard.sha256}.tar" for shard in index.split.shards[:2])

        def requests_for(sample):
            server.asked.clear()
            assert index.image(sample) == index_of(shapes).image(sample)
            settle()
            return len(server.asked)

        assert (requests_for(0) > 0, requests_for(1), requests_for(24)) == (True, 0, 1)
        assert (first.exists(), second.exists()) == (True, False)
        os.utime(first, (0, 0))
        requests_for(24)
        assert (first.exists(), second.exists()) == (False, True)

        os.truncate(second, 100)
        requests_for(24)
        assert requests_for(25) == 0

        server.faults = repeat("busy")
        with pytest.raises(CafeganError, match=r"train-000000\.tar after 7 tries \(status 503"):
            index.image(0)


def test_the_hub_alone_gets_the_token_and_is_asked_for_whole_shards(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("CAFEGAN_SHARD_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", "hf_own")
    with http_server(shapes) as hub, http_server(shapes) as other:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        index = index_of(hub.url)
        hub.asked.clear()
        assert all(index.image(n) == index_of(shapes).image(n) for n in range(len(index)))
        index_of(other.url)
    assert len(hub.asked) == len(index.split.shards)
    assert (hub.tokens, other.tokens) == ({"Bearer hf_own"}, {None})


def test_a_server_that_asks_for_patience_gets_it_up_to_a_limit(shapes, monkeypatch):
    monkeypatch.setattr(streams, "time", SimpleNamespace(sleep=(waits := []).append))
    monkeypatch.setattr(remote, "_strict_servers", set())
    with http_server(shapes, ["limited"] * 8) as server:
        assert not remote.counts_requests(server.url)
        assert streams.stamp_of(f"{server.url}/dataset.json").size > 0
        assert (waits, remote.counts_requests(server.url)) == ([70] * 8, True)
        server.faults = repeat("limited")
        with pytest.raises(CafeganError, match="status 429"):
            streams.stamp_of(f"{server.url}/dataset.json")


def test_a_full_quota_ends_caching_and_is_said_once(shapes, tmp_path, monkeypatch, capsys):
    def full(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setenv("CAFEGAN_SHARD_CACHE", str(tmp_path))
    monkeypatch.setattr(shard_cache, "sync", full)
    with http_server(shapes, ranges=False) as server:
        index = index_of(server.url)
        assert [index.image(n) for n in (0, 1)] == [index_of(shapes).image(n) for n in (0, 1)]
    assert capsys.readouterr().err.count("Disk quota exceeded. Set CAFEGAN_SHARD_CACHE") == 1


@pytest.mark.long
def test_the_real_img2datasets_shards_train_unchanged(tmp_path):
    if not shutil.which("img2dataset"):
        pytest.skip("needs img2dataset on the path: pipx install img2dataset")
    photos, out = list_shapes(24, 0)["train"], tmp_path / "shards"
    with http_server(tmp_path) as server:
        rows = ["url\tcaption", f"{server.url}/absent.jpg\tgone"]
        for number, photo in enumerate(photos):
            Image.open(io.BytesIO(photo.read())).resize((400, 300)).save(tmp_path / f"{number}.jpg")
            rows.append(f"{server.url}/{number}.jpg\t{photo.captions[0]}")
        (tmp_path / "urls.tsv").write_text("\n".join(rows))
        flags = "--input_format", "tsv", "--caption_col", "caption", "--output_format", "webdataset"
        flags += "--output_folder", out, "--number_sample_per_shard", 10, "--thread_count", 2
        quiet = os.environ | {"NO_ALBUMENTATIONS_UPDATE": "1"}
        subprocess.run(words("img2dataset", tmp_path / "urls.tsv", *flags), env=quiet, check=True)
    index = index_of(out)
    assert {index.caption(n, 0) for n in range(24)} == {photo.captions[0] for photo in photos}
    assert {index.picture(n)[1].size for n in range(24)} == {(256, 192)}
    assert final_bytes(train(tmp_path / "run", out, *SIX_STEPS).path)[0] == 6
