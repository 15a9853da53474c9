import io
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset
from helpers import command, contents, refusal
from made_cub import write_cub
from PIL import Image

from benchmarks.pair import CPU, configure
from cafegan.data.captions import CaptionCache
from cafegan.data.dataset import Dataset
from cafegan.data.images import View, crop, decode
from cafegan.data.index import Index
from cafegan.data.loader import Batches
from cafegan.data.sources.cub import bird_square, list_cub, split_names
from cafegan.data.sources.shapes import SCENES, shows_colours
from cafegan.errors import UserError
from cafegan.evaluation.pictures import Crops

NAMES = [f"00{s}.Some_Bird/Some_Bird_000{n}.jpg" for s in (1, 2, 3) for n in (1, 2)]


@pytest.fixture
def cub(tmp_path):
    return write_cub(tmp_path / "cub", NAMES)


def prepared(source, out, *flags):
    assert command("prepare", "cub", source, "--out", out, *flags) == 0
    return Dataset.open(out)


def stock_samples(split):
    urls = [shard.location for shard in split.shards]
    return list(webdataset.WebDataset(urls, shardshuffle=False))


def test_the_stock_reader_gets_each_photo_with_its_own_captions(cub, tmp_path):
    dataset = prepared(cub, tmp_path / "out", "--samples-per-shard", 3)
    for split, names in (("test", NAMES[:2]), ("train", NAMES[2:])):
        samples = stock_samples(dataset.split(split))
        records = [json.loads(sample["json"]) for sample in samples]
        assert sorted(record["name"] for record in records) == names
        for sample, record in zip(samples, records, strict=True):
            assert record["captions"] == [f"this is {record['name']}", "a second caption"]
            assert sample["txt"].decode() == record["captions"][0]
            original = (cub / "CUB_200_2011/images" / record["name"]).read_bytes()
            if split == "test":
                assert sample["jpg"] == original
            else:
                image = Image.open(io.BytesIO(sample["jpg"]))
                assert (image.size, image.mode) == ((60, 60), "RGB")


def test_training_and_reference_crops_both_frame_the_bird(cub, tmp_path):
    dataset = prepared(cub, tmp_path / "out")
    for split in ("train", "test"):
        crops = Crops(Index(dataset.split(split)), side=64)
        for pixels in crops.images(range(len(crops))):
            if pixels[32, 32, 0] != pixels[32, 32, 2]:  # Not the grey photo.
                red = (pixels[..., 0] > pixels[..., 2]).float().mean()
                assert float(red) == pytest.approx((304 / 256 / 1.5) ** 2, abs=0.04)
    assert bird_square((10, 20, 101, 40)) == (-15, -35, 135, 115)


def test_preparing_gives_the_same_bytes_from_files_saved_another_way(cub, tmp_path):
    prepared(cub, tmp_path / "clean")
    for path in cub.rglob("*.txt"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n\r\n"))
    (cub / "text").rename(cub / "CUB_200_2011" / "text_c10")
    prepared(cub / "CUB_200_2011", tmp_path / "windows")
    assert contents(tmp_path / "windows") == contents(tmp_path / "clean")


def test_cubs_archives_give_the_same_bytes_as_its_folders(cub, tmp_path, capsys):
    prepared(cub, tmp_path / "unpacked")
    downloads, birds = tmp_path / "downloads", tmp_path / "attngan" / "birds"
    photos = shutil.make_archive(downloads / "CUB_200_2011", "gztar", cub, "CUB_200_2011")
    shutil.make_archive(birds / "text", "zip", cub, "text")
    shutil.make_archive(downloads / "birds", "zip", birds.parent, "birds")
    prepared(downloads, tmp_path / "out" / "found")
    prepared(photos, tmp_path / "out" / "named", "--captions", birds / "text.zip")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["found", "named"]
    for name in ("found", "named"):
        assert contents(tmp_path / "out" / name) == contents(tmp_path / "unpacked")
    os.truncate(photos, 900)
    assert "cut short" in refusal(capsys, "prepare", "cub", downloads, "--out", tmp_path / "cut")


def test_prepare_repeats_and_repairs_its_own_work_and_overwrites_nothing_else(
    cub, tmp_path, capsys
):
    out = tmp_path / "out"
    first = prepared(cub, out)
    (out / "train-000000.tar").unlink()
    assert prepared(cub, out) == first
    assert len(Index(first.split("train"))) == 4
    assert "different dataset" in refusal(capsys, "prepare", "shapes", "--out", out)
    assert "other files" in refusal(capsys, "prepare", "shapes", "--out", cub)


@pytest.mark.parametrize(
    ("path", "content", "cause"),
    [
        ("CUB_200_2011/images.txt", None, "no CUB_200_2011/images.txt"),
        ("CUB_200_2011/images.txt", b"", "lists no photos"),
        ("CUB_200_2011/bounding_boxes.txt", b"1 2 3\n", "line 1"),
        ("CUB_200_2011/bounding_boxes.txt", b"1 1 2 3 4\n", "no row for photo"),
        (f"CUB_200_2011/images/{NAMES[2]}", None, "is missing"),
        (f"CUB_200_2011/images/{NAMES[2]}", b"text", "not an image"),
        (f"text/{NAMES[2][:-4]}.txt", b"\n", "no caption"),
        (f"text/{NAMES[2][:-4]}.txt", "a bird".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_broken_source_is_named(cub, tmp_path, capsys, path, content, cause):
    (cub / path).unlink() if content is None else (cub / path).write_bytes(content)
    assert cause in refusal(capsys, "prepare", "cub", cub, "--out", tmp_path / "out")
    assert not (tmp_path / "out" / "dataset.json").exists()


@pytest.mark.parametrize("harm", ["missing", "cut", "changed"])
def test_a_harmed_shard_is_named_even_after_it_was_indexed(shapes, tmp_path, harm):
    dataset = Dataset.open(shutil.copytree(shapes, tmp_path / "data"))
    path = Path(dataset.split("train").shards[1].location)
    data = path.read_bytes()
    path.unlink()
    if harm != "missing":
        path.write_bytes(data[:512] if harm == "cut" else data[:600] + b"!" + data[601:])
    with pytest.raises(UserError, match=path.name):
        dataset.split("train")


def test_real_cub_splits_by_species(shared, tmp_path):
    metadata = shared("data/cub-metadata")
    splits = split_names(metadata / "CUB_200_2011")
    assert [len(splits[name]) for name in ("train", "test")] == [8855, 2933]
    published = pickle.loads((metadata / "test/filenames.pickle").read_bytes())
    assert {name.removesuffix(".jpg") for name in splits["test"].values()} == set(published)
    tuning = split_names(metadata / "CUB_200_2011", for_tuning=True)
    assert tuning["train"] | tuning["test"] == splits["train"]
    species = [{name.partition("/")[0] for name in part.values()} for part in tuning.values()]
    assert [len(part) for part in species] == [109, 41]
    assert species[0].isdisjoint(species[1])
    fifty = list_cub(shared("data/cub-50"), None, tmp_path)
    assert [len(photos) for photos in fifty.values()] == [1906, 983]


def test_untouched_cub_photos_are_prepared(shared, tmp_path):
    dataset = prepared(shared("data/cub-originals"), tmp_path / "out")
    assert [dataset.split(name).samples for name in ("train", "test")] == [40, 24]
    assert "\ufffd" not in "".join(Index(dataset.split("train")).shard_captions(0))
    crops = Crops(Index(dataset.split("test")), side=256, at_least=25)
    assert torch.stack(crops.images(range(len(crops)))).shape == (48, 256, 256, 3)


def test_a_full_size_crop_is_cut_and_not_resampled():
    pixels = np.random.default_rng(0).integers(256, size=(304, 320, 3), dtype=np.uint8)
    cut = crop(Image.fromarray(pixels), 256, View(0.999, 0.0, flip=True))
    assert np.array_equal(cut, pixels[:256, 64:][:, ::-1])


def test_the_pixel_check_accepts_only_the_right_colours(shapes):
    index = Index(Dataset.open(shapes).split("train"))
    for sample in range(0, len(index), 5):
        image = crop(decode(index.image(sample)), 64, View())
        (true,) = (scene for scene in SCENES if scene.caption == index.caption(sample, 0))
        assert {s[::2] for s in SCENES if shows_colours(image, s)} == {true[::2]}
    assert not any(shows_colours(Image.new("RGB", (64, 64), "white"), s) for s in SCENES)


@pytest.fixture
def captions(shapes):
    """A cache whose embedding of a caption is that caption's number among the scenes."""
    cache = CaptionCache(Index(Dataset.open(shapes).split("train")), "scene numbers")
    known = [scene.caption for scene in SCENES]
    for shard in cache.missing_shards():
        cache.fill(shard, lambda texts: np.array([[known.index(t)] for t in texts], np.float32))
    return cache


def test_each_picture_comes_with_its_own_caption_and_another(captions):
    batch = Batches(captions, configure("cafegan", "tiny", 18))[1]
    for pixels, text in zip(batch.pixels, batch.text, strict=True):
        assert shows_colours(Image.fromarray(pixels.numpy()), SCENES[int(text)])
    assert (batch.text != batch.mismatched_text).all()
    assert sorted(batch.text.flatten()) == sorted(batch.mismatched_text.flatten())


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_ranks_and_workers_see_the_same_batches(captions):
    config = configure("cafegan", "tiny", 8)
    whole = Batches(captions, config)
    streams = [
        list(Batches(captions, config, rank, 2).stream(range(5, 9), workers, CPU))
        for rank, workers in ((0, 0), (1, 4))
    ]
    for step, *slices in zip(range(5, 9), *streams, strict=True):
        for expected, *parts in zip(whole[step], *slices, strict=True):
            assert torch.equal(torch.cat(parts), expected)
