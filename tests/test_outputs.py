"""What commands write: it replaces nothing, leaves nothing behind and holds nothing private."""

import errno
import hashlib
import io
import json
import os
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from helpers import command, contents, encoded, refusal, spawn, wait_until, words
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from cafegan.cli.main import build_parser
from cafegan.data import writer
from cafegan.data.dataset import Dataset
from cafegan.data.images import decode
from cafegan.data.index import Index
from cafegan.data.leaks import photo_id
from cafegan.data.photo import Photo
from cafegan.data.private import without_metadata
from cafegan.data.sources.folder import list_pictures
from cafegan.errors import UserError
from cafegan.inference.album import open_album
from cafegan.scratch import scratch_in

SECRET = b"12 Home Street"
HOLD_SCRATCH = """
import pathlib, sys, time
from cafegan.scratch import scratch_in
with scratch_in(pathlib.Path(sys.argv[1])) as scratch:
    (scratch / "work").touch()
    time.sleep(100)
"""


def test_sample_replaces_nothing_and_repeats_without_copies(trained, tmp_path):
    for name in ("grid.png", "000-a-bird-seed0.txt", "interpolation.gif"):
        (tmp_path / name).write_text("mine")
    strip = "--interpolate", 2, "--to-seed", 1, "--gif"
    for flags, added in [((), 3), ((), 0), (("--truncation", 0.1), 3), (strip, 2)]:
        before = contents(tmp_path)
        assert command("sample", trained, "a bird", "--out", tmp_path, *flags) == 0
        assert before.items() <= contents(tmp_path).items()
        assert len(contents(tmp_path)) == len(before) + added
    (tmp_path / "grid.png").unlink()
    assert [photo.captions for photo in list_pictures(tmp_path)] == [("a bird",)] * 2


def test_inspect_keeps_another_picture_and_names_its_own(shapes, tmp_path, capsys):
    (tmp_path / "a.png").write_text("mine")
    assert (
        command("inspect", shapes / "test-000000.tar", "--out", tmp_path / "a.png", "--json") == 0
    )
    assert Image.open(json.loads(capsys.readouterr().out)["contact_sheet"]).format == "PNG"
    assert (tmp_path / "a.png").read_text() == "mine"


def test_a_filesystem_without_links_loses_nothing_either(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    (tmp_path / "a-2.txt").symlink_to("nowhere")
    with open_album(tmp_path) as album:
        names = [album.add("a", {".txt": data})[0].name for data in (b"1", b"2", b"1")]
    assert names == ["a.txt", "a-3.txt", "a.txt"]


@pytest.mark.parametrize(
    "flags",
    [
        ("--truncation", 0.3, 0.6, 1.0),
        ("--truncation=0.3", "none"),
        ("--seed", 1, 2),
        ("--count", 2, "4,8"),
        ("--best_of", 2, 4),
        ("--device", "cpu", "cuda"),
        ("--gif", "yes"),
        ("--cuda-graph", "yes", "no"),
        ("--prompts-file", __file__, __file__),
    ],
)
def test_a_flags_further_value_is_no_prompt(flags):
    with pytest.raises(UserError, match="before the flags"):
        build_parser().parse_args(words("sample", "run", "a bird", *flags, "--out", "out"))


def test_prompts_may_follow_flags_and_may_be_numbers():
    line = "sample", "run", "7", "--seed", 1, "2 birds", "--gif", "a cat", "--out", "out", "x" * 300
    assert build_parser().parse_args(words(*line)).prompts == ["7", "2 birds", "a cat", "x" * 300]


def test_scratch_is_cleared_once_its_command_is_dead_and_no_sooner(trained, tmp_path):
    process = spawn(
        sys.executable, "-c", HOLD_SCRATCH, out := tmp_path / "out", log=tmp_path / "log"
    )
    try:
        (work,) = wait_until(lambda: list(out.glob(".*/work")))
        (out / ".cafegan-notes.scratch").touch()
        with scratch_in(out) as own, scratch_in(out):
            assert work.exists() and own.exists()
    finally:
        process.kill()
        process.wait()
    assert command("export", trained, "--out", out / "model") == 0
    assert sorted(path.name for path in out.iterdir()) == [".cafegan-notes.scratch", "model"]


def test_prepare_clears_up_after_a_try_that_was_killed_at_its_very_end(tmp_path):
    flags = "prepare", "shapes", "--train-samples", 2, "--test-samples", 0, "--out", tmp_path / "d"
    assert command(*flags) == 0
    whole = contents(tmp_path / "d")
    for left in (".cafegan-0123456789ab.scratch", "d/.preparing"):
        (tmp_path / left).mkdir()
        (tmp_path / left / "train-000000.tar.json").write_text('{"listing": ')
    assert command(*flags) == 0
    assert ([path.name for path in tmp_path.iterdir()], contents(tmp_path / "d")) == (["d"], whole)


def test_export_refuses_to_write_what_would_not_open(trained, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Name one inside" in refusal(capsys, "export", trained, "--out", ".")
    assert command("export", trained, "--out", "a") == 0
    os.truncate("a/generator.safetensors", Path("a/generator.safetensors").stat().st_size - 1)
    assert "damaged" in refusal(capsys, "export", "a", "--out", "b")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_captions_too_many_for_a_shard_are_skipped(tmp_path):
    data = encoded(Image.new("RGB", (8, 8)))
    photos = [Photo(str(n), lambda: data, ("a" * 20_000,) * n) for n in (1, 900)]
    writer.write_dataset("folder", {"train": photos}, tmp_path, most_skipped=1)
    assert Dataset.open(tmp_path).split("train").samples == 1


def private_photos():
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(24, 40, 4), dtype="u1"))
    (text := PngImagePlugin.PngInfo()).add_text("Comment", SECRET.decode())
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + SECRET
    for turn in (1, 6):
        (exif := Image.Exif())[ExifTags.Base.Orientation] = turn
        exif[ExifTags.Base.Artist] = SECRET.decode()
        notes = {"exif": exif.tobytes(), "xmp": SECRET, "comment": SECRET, "icc_profile": profile}
        rgb = image.convert("RGB")
        yield encoded(rgb, "JPEG", **notes) + SECRET, "JPEG"
        yield encoded(rgb, "JPEG", progressive=True, restart_marker_blocks=1, **notes), "JPEG"
        yield encoded(rgb, "MPO", save_all=True, append_images=[rgb], **notes), "JPEG"
        yield encoded(rgb.convert("CMYK"), "JPEG", exif=exif, comment=SECRET), "JPEG"
        yield encoded(image, "PNG", pnginfo=text, **notes) + SECRET, "PNG"
        yield encoded(image, "WEBP", **notes), "WEBP" if turn == 1 else "PNG"
        yield encoded(rgb, "TIFF", exif=exif), "PNG"
    yield encoded(rgb, "GIF", comment=SECRET), "PNG"


@pytest.mark.parametrize(("data", "kind"), list(private_photos()), ids=count())
def test_no_shard_holds_a_photos_metadata_and_its_pixels_stay(data, kind, tmp_path):
    assert SECRET in data
    photos = [Photo("a", lambda: data, ("a",))]
    writer.write_dataset("folder", {"train": photos, "test": photos}, tmp_path)
    assert SECRET not in b"".join(contents(tmp_path).values())
    train, test = (Index(Dataset.open(tmp_path).split(name)) for name in ("train", "test"))
    assert np.array_equal(test.picture(0)[1], decode(data))
    assert Image.open(io.BytesIO(test.image(0))).format == kind
    assert without_metadata(test.image(0)) == test.image(0)
    assert {*train.photo_ids, *test.photo_ids} == {photo_id(hashlib.sha256(data).hexdigest())}


def test_a_dataset_of_version_1_opens_and_is_restored_to_its_own_bytes(tmp_path, monkeypatch):
    data, _ = next(private_photos())
    splits = {name: [Photo("a", lambda: data, ("a",))] for name in ("train", "test")}
    with monkeypatch.context() as earlier:
        members = writer._members
        earlier.setattr(writer, "_members", lambda photo, split, _: members(photo, split, False))
        writer.write_dataset("folder", splits, tmp_path)
    manifest = json.loads((tmp_path / "dataset.json").read_text()) | {"version": 1}
    del manifest["metadata_removed"]
    (tmp_path / "dataset.json").write_text(json.dumps(manifest))
    before = {name: Dataset.open(tmp_path).split(name).fingerprint for name in splits}
    (tmp_path / "train-000000.tar").unlink()
    assert not writer.write_dataset("folder", splits, tmp_path).metadata_removed
    assert {name: Dataset.open(tmp_path).split(name).fingerprint for name in splits} == before
    assert Index(Dataset.open(tmp_path).split("test")).image(0) == data
