"""`prepare folder`, `table` and `coco`, and `inspect`."""

import csv
import io
import json
import math
import shutil
import unicodedata
from dataclasses import replace

import numpy as np
import pyarrow
import pytest
import webdataset
from helpers import QUICK, change_in_secret, command, contents, encoded, gap, refusal, train
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin
from pyarrow import parquet

from cafegan.data.dataset import Dataset
from cafegan.data.images import decode
from cafegan.data.index import Index
from cafegan.data.limits import UnusableError
from cafegan.data.photo import Photo
from cafegan.data.sources.prompts import read_prompts
from cafegan.data.sources.rows import Columns, read_rows
from cafegan.data.sources.shapes import list_shapes
from cafegan.data.splits import divide
from cafegan.data.writer import write_dataset
from cafegan.errors import UserError

CAPTIONS = {
    "a.b.jpg": "NA",
    "a.c.jpg": "007",
    "with space.JPG": 'a "quoted" bird, with a comma; and more',
    "café.png": "ein Vögelchen 🐦",
    "one/same.jpg": "=1+1",
    "two/same.jpg": "null",
}


def grey(number):
    return Image.new("RGB", (40, 30), (20 + 8 * number,) * 3)


@pytest.fixture
def pictures(tmp_path):
    for number, name in enumerate(CAPTIONS):
        # As macOS spells an accent.
        path = tmp_path / "pictures" / unicodedata.normalize("NFD", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        grey(number).save(path)
    (tmp_path / "pictures" / "._a.b.jpg").write_bytes(b"a resource fork")
    return tmp_path / "pictures"


def prepare(kind, source, out, *flags):
    assert command("prepare", kind, source, "--out", out, *flags) == 0
    return out


def stock(out, split="*"):
    shards = sorted(map(str, out.glob(f"{split}-*.tar")))
    return list(webdataset.WebDataset(shards, shardshuffle=False).decode("pil"))


def assert_each_has_its_caption(out):
    found = [(round((s["jpg"].getpixel((5, 5))[0] - 20) / 8), s["txt"]) for s in stock(out)]
    assert sorted(found) == list(enumerate(CAPTIONS.values()))


def table(header=("file_name", "text"), **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([header, *CAPTIONS.items()])
    return text.getvalue()


def test_side_cars_follow_odd_names_and_each_line_is_a_caption(pictures, tmp_path, capsys):
    for name, caption in CAPTIONS.items():
        text = f"\ufeff{caption} \r\n\r\nanother\r\n"
        (pictures / name).with_suffix(".TXT" if "space" in name else ".txt").write_text(text)
    out = prepare("folder", pictures, tmp_path / "out", "--test-share", "33%")
    said = capsys.readouterr().out
    assert "train: 4 samples, 8 captions\ntest: 2 samples, 4 captions" in said
    assert "each line of a .txt" in said
    assert_each_has_its_caption(out)


JSON_LINES = "".join(
    json.dumps({"File_Name": n, "Text": c}) + "\r\n\r\n" for n, c in CAPTIONS.items()
)
TABLES = {
    "clean.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "excel.CSV": "\ufeffsep=;\r\nMy birds;\r\n;\r\n" + table(("File Name", "TEXT"), delimiter=";"),
    "empty rows.csv": table().replace("\r\n", "\r\n,\r\n\r\n"),
    "old mac.csv": table(lineterminator="\r"),
    "windows paths.csv": table().replace("/", "\\"),
    "open_clip.csv": table(("filepath", "title"), delimiter="\t"),
    "unquoted.tsv": "image\tcaption\n" + "".join(f"{n}\t{c}\n" for n, c in CAPTIONS.items()),
    "rows.jsonl": "\ufeff" + JSON_LINES,
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_as_people_save_them_give_the_clean_result(name, pictures, tmp_path):
    (tmp_path / name).write_bytes(TABLES[name].encode())
    out = prepare("table", tmp_path / name, tmp_path / "table", "--images", pictures)
    assert_each_has_its_caption(out)
    (tmp_path / name).rename(pictures / f"Metadata.{name.rpartition('.')[2]}")
    assert_each_has_its_caption(prepare("folder", pictures, tmp_path / "folder"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"a.b.jpg,a bird\n", "no image column"),
        (b"file_name,text,caption\na.b.jpg,one,two\n", "several caption columns"),
        (b"file_name,text\na.b.jpg,red, small\n", "line 2: it has 3 cells"),
        (b'file_name,text\na.b.jpg,"a 5 inch bird\na.c.jpg,12"\n', "a quote opens here"),
        ("file_name,text\na.b.jpg,café\n".encode("cp1252"), "not UTF-8"),
        ("file_name,text\na.b.jpg,bird\n".encode("utf-16-le"), "not UTF-8"),
        (b"file_name,text\nhttps://example.org/a.jpg,a bird\n", "img2dataset"),
        (b"file_name,text,split\na.b.jpg,a,train\na.b.jpg,b,test\n", "both train and test"),
        (b"file_name,text,split\na.b.jpg,a,1\n", "Write train, val or test"),
        (b"file_name,text\nabsent.jpg,a\n", "'absent.jpg': the file is missing"),
        (b"file_name,text,notes\na.b.jpg,a\na.c.jpg,red, small\n", "line 3: it has more or fewer"),
        (b'text,file_name\n"a 5 inch bird,a.b.jpg\n12",a.c.jpg\n', "a quote opens here"),
        (b"file_name,text\n" + "é".encode() * 300 + b".jpg,a\n", "cannot be read"),
        (b"file_name,text\n", "no usable photo"),
        (b"", "is empty"),
    ],
)
def test_an_ambiguous_table_is_refused(text, cause, pictures, tmp_path, capsys):
    (file := pictures / "table.csv").write_bytes(text)
    assert cause in refusal(capsys, "prepare", "table", file, "--out", tmp_path / "out")


words = st.text(st.characters(codec="utf-8", categories=("L", "N", "P", "S")), min_size=1)


@given(st.lists(st.lists(words, min_size=1).map(" ".join), min_size=1), st.sampled_from(",;\t|"))
def test_any_caption_survives_any_delimiter(tmp_path_factory, captions, delimiter):
    with (path := tmp_path_factory.getbasetemp() / "any.csv").open("w", newline="") as file:
        rows = [("image", "caption"), *((f"{n}.jpg", text) for n, text in enumerate(captions))]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert [row.captions for row in read_rows(path, Columns())] == [(text,) for text in captions]


@pytest.mark.parametrize(
    ("cell", "captions"),
    [
        ("a shot of logo.png, in blue\nand red", ("a shot of logo.png, in blue and red",)),
        (str(["one, two", "it's"]), ("one, two", "it's")),
        ("['one'\n 'two']", ("one", "two")),
        ("['a' bird, 'b']", ("['a' bird, 'b']",)),
    ],
)
def test_a_quoted_cell_is_one_caption_unless_it_is_a_list(cell, captions, tmp_path):
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), ("0.jpg", cell)])
    assert [row.captions for row in read_rows(tmp_path / "t.csv", Columns())] == [captions]


def test_a_split_holds_where_only_later_rows_or_the_tables_folders_name_it(pictures, tmp_path):
    rows = [{"file_name": name, "text": caption} for name, caption in CAPTIONS.items()]
    tables = {"t.jsonl": rows[:4] + [row | {"split": "Test"} for row in rows[4:]]}
    tables |= {"train/metadata.jsonl": rows[:4], "test/metadata.jsonl": rows[4:]}
    for name, content in tables.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("\n".join(map(json.dumps, content)))
    files = [tmp_path / name for name in tables]
    for out, named in ((tmp_path / "rows", files[:1]), (tmp_path / "folders", files[1:])):
        assert command("prepare", "table", *named, "--images", pictures, "--out", out) == 0
        assert_each_has_its_caption(out)
        assert {sample["txt"] for sample in stock(out, "test")} == {"=1+1", "null"}


def test_nested_splits_a_vast_caption_and_a_long_history_are_taken_in_stride(tmp_path, capsys):
    (history := PngImagePlugin.PngInfo()).add_itxt("History", "edit " * 300_000, zip=True)
    names = [f"images/{split}/{n}.png" for split in ("train", "val") for n in range(2)]
    for number, name in enumerate(names):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        grey(number).save(tmp_path / "in" / name, pnginfo=history)
    rows = ["file,text", f"{names[0]},{'word ' * 30_000}", *(f"{name},a" for name in names[1:])]
    (tmp_path / "in/metadata.csv").write_text("\n".join(rows))
    out = prepare("folder", tmp_path / "in", tmp_path / "out", "--most-skipped", 0.25)
    assert "past the limit of 20,000 characters: 1" in capsys.readouterr().out
    assert sorted(sample["json"]["name"] for sample in stock(out, "test")) == names[2:]


def test_a_picture_that_memory_cannot_hold_is_named(tmp_path):
    def read():
        raise MemoryError

    with pytest.raises(UserError, match="memory for 'vast'"):
        write_dataset("folder", {"train": [Photo("vast", read, ("a",))]}, tmp_path)


def test_a_prompt_file_as_windows_saves_it(tmp_path):
    (tmp_path / "prompts.txt").write_bytes(b"\xef\xbb\xbfa red, small bird \r\n\r\n007\r\n")
    assert read_prompts(tmp_path / "prompts.txt") == ["a red, small bird", "007"]


def test_parquet_may_hold_its_pictures_and_name_its_split(tmp_path):
    rows = [
        {"photo": {"bytes": encoded(grey(n)), "path": None}, "en": [caption, "another"]}
        for n, caption in enumerate(CAPTIONS.values())
    ]
    files = tmp_path / "train-00000.parquet", tmp_path / "validation-00000.parquet"
    for file, part in zip(files, (rows[:4], rows[4:]), strict=True):
        parquet.write_table(pyarrow.Table.from_pylist(part), file)
    flags = "--image-column", "photo", "--caption-column", "EN", "--out", tmp_path / "out"
    assert command("prepare", "table", *files, *flags) == 0
    assert_each_has_its_caption(tmp_path / "out")
    assert {sample["txt"] for sample in stock(tmp_path / "out", "test")} == {"=1+1", "null"}


@given(st.lists(st.integers(0, 60), min_size=40, max_size=200), st.integers(0, 9), st.randoms())
def test_a_seeded_split_keeps_copies_together_in_any_order(contents, seed, chance):
    photos = [Photo(str(n), bytes, ("a",), revision=str(c)) for n, c in enumerate(contents)]
    splits = divide(photos, 0.25, seed)
    train, test = ({p.revision for p in splits[name]} for name in ("train", "test"))
    assert not train & test
    assert len(splits["train"]) + len(splits["test"]) == len(photos)
    assert not any(photo.fault for photo in splits["test"])
    assert 0 <= round(len(photos) / 4) - len(splits["test"]) < max(map(contents.count, contents))
    assert set(divide(chance.sample(photos, len(photos)), 0.25, seed)["test"]) == set(
        splits["test"]
    )


def test_the_seed_moves_the_split_and_a_given_split_loses_its_leaks():
    photos = [Photo(str(n), bytes, ("a",), revision=str(n)) for n in range(50)]
    assert divide(photos, None, 0)["test"] != divide(photos, None, 1)["test"]
    given = [replace(photos[n], split=s) for n, s in ((0, "Train"), (0, "val"), (1, "val"))]
    assert [p.fault for p in divide(given, None, 0)["test"]] == ["a copy of a training photo", None]


def scene():
    image = Image.new("RGB", (64, 32), (200, 40, 40))
    image.paste((255, 255, 255), (0, 0, 16, 16))
    return image


def odd_pictures():
    hidden = scene().convert("RGBA")
    hidden.paste((0, 0, 0, 0), (0, 0, 16, 16))
    deep = np.asarray(scene().convert("L"), np.uint16) * 257
    yield pytest.param(encoded(scene().convert("CMYK"), "JPEG", quality=100), scene(), id="cmyk")
    yield pytest.param(encoded(scene().quantize(4), "GIF"), scene(), id="palette")
    yield pytest.param(encoded(hidden), scene(), id="transparent")
    yield pytest.param(encoded(hidden.quantize(4)), scene(), id="transparent palette")
    yield pytest.param(encoded(Image.fromarray(deep)), scene().convert("L"), id="16-bit")
    clear = encoded(Image.fromarray(np.where(deep == 65535, 0, deep)), transparency=0)
    yield pytest.param(clear, scene().convert("L"), id="transparent 16-bit")
    floats = Image.fromarray(np.float32(deep / 257))
    yield pytest.param(encoded(floats, "TIFF"), scene().convert("L"), id="float")
    for orientation in range(9):
        (exif := Image.Exif())[0x0112] = orientation
        data = encoded(scene(), "JPEG", exif=exif, quality=100, subsampling=0)
        shown = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        yield pytest.param(data, shown, id=f"orientation {orientation}")


@pytest.mark.parametrize(("data", "shown"), list(odd_pictures()))
def test_pictures_look_as_in_a_viewer_in_both_splits(data, shown, tmp_path):
    photos = [Photo("odd", lambda: data, ("a",))]
    write_dataset("folder", {"train": photos, "test": photos}, tmp_path)
    for split in ("train", "test"):
        _, image = Index(Dataset.open(tmp_path).split(split)).picture(0)
        assert gap(image, shown.convert("RGB")) <= 6


@pytest.mark.filterwarnings("ignore:Image size")
def test_a_picture_past_the_limit_is_refused_unread():
    header = b"P6 20000 20000 255 "
    with pytest.raises(UnusableError, match="250 million pixels"):
        decode(header)


def test_skipped_items_are_counted_and_listed_and_too_many_fail(tmp_path, capsys):
    (source := tmp_path / "source").mkdir()
    for number in range(20):
        grey(number).save(source / f"{number}.png")
        (source / f"{number}.txt").write_text("grey")
    (source / "3.txt").unlink()
    (source / "4.png").write_bytes((source / "4.png").read_bytes()[:60])
    with (source / "5.png").open("wb") as file:
        file.truncate(2**40)
    (source / "6.txt").write_bytes("café".encode("cp1252"))
    (source / "7.png").rename(source / "7.dng")
    (source / "README.txt").write_text("My pictures")
    out = tmp_path / "out"
    assert "4 of 20 items" in refusal(capsys, "prepare", "folder", source, "--out", out)
    assert "only partly prepared" in refusal(capsys, "inspect", out)
    prepare("folder", source, out, "--most-skipped", 0.25)
    assert "skipped, no caption: 1" in capsys.readouterr().out
    assert (out / "skipped.txt").read_text().splitlines() == [
        "no caption: '3.png'",
        "the image is damaged or cut short: '4.png'",
        "past the limit of 512 MiB: '5.png'",
        "its caption file is not readable as UTF-8: '6.png'",
        "a caption file with no readable picture: '7.txt'",
    ]
    assert len(stock(out)) == 15


def test_an_interrupted_prepare_keeps_its_shards_and_ends_with_the_same_bytes(tmp_path):
    reads = []

    def counted(photo, fails_at):
        def read():
            reads.append(photo.name)
            if len(reads) == fails_at:
                raise KeyboardInterrupt
            return photo.read()

        return replace(photo, read=read)

    def write(out, fails_at=None):
        reads.clear()
        photos = [counted(photo, fails_at) for photo in list_shapes(40, 0)["train"]]
        write_dataset("shapes", {"train": photos}, tmp_path / out, 10)

    write("whole")
    with pytest.raises(KeyboardInterrupt):
        write("parted", fails_at=35)
    write("parted")
    assert 0 < len(reads) <= 20
    assert contents(tmp_path / "parted") == contents(tmp_path / "whole")


def write_coco(root, year):
    (root / "annotations").mkdir(parents=True, exist_ok=True)
    for offset, part in enumerate((f"train{year}", f"val{year}")):
        (root / part).mkdir()
        images = [{"id": n, "file_name": f"COCO_{part}_{n}.jpg"} for n in range(3)]
        for image in images:  # One of COCO's .jpg files is a PNG.
            grey(3 * offset + image["id"]).save(root / part / image["file_name"], "PNG")
        said = [{"image_id": n % 3, "caption": f"{part} \n{n % 3}.\n"} for n in range(18)]
        boxes = [{"image_id": 1, "bbox": [1, 2, 3, 4], "segmentation": [[0]]}]
        for kind, annotations in (("captions", said), ("instances", boxes)):
            text = json.dumps({"images": images, "annotations": annotations}, indent=1)
            (root / f"annotations/{kind}_{part}.json").write_text(text, "utf-8-sig", newline="\r\n")
    return root


def test_coco_comes_from_folders_or_zips_with_its_boxes(tmp_path, capsys):
    root = write_coco(tmp_path / "coco", 2014)
    out = prepare("coco", root, tmp_path / "unpacked")
    records = sorted((sample["json"] for sample in stock(out, "test")), key=lambda r: r["name"])
    assert [record["captions"] for record in records] == [[f"val2014 {n}."] * 6 for n in range(3)]
    assert [record["boxes"] for record in records] == [[], [[1, 2, 3, 4]], []]
    assert json.loads((out / "dataset.json").read_text())["source"] == "coco-2014"
    zips = [
        shutil.make_archive(tmp_path / "zips" / name, "zip", root, name.partition("_")[0])
        for name in ("train2014", "val2014", "annotations_trainval2014")
    ]
    assert contents(prepare("coco", tmp_path / "zips", tmp_path / "found")) == contents(out)
    assert command("prepare", "coco", *zips, "--out", tmp_path / "named") == 0
    assert contents(tmp_path / "named") == contents(out)

    def message(*flags):
        return refusal(capsys, "prepare", "coco", root, "--out", tmp_path / "other", *flags)

    assert "captions_val2017.json" in message("--year", 2017)
    write_coco(root, 2017)
    assert "Give --year" in message()
    (root / "annotations/captions_val2017.json").write_text('{"images": [')
    assert "Cannot read captions_val2017.json" in message("--year", 2017)


@pytest.mark.parametrize(
    ("kind", "name", "counts"), [("coco", "coco-100", [50, 50]), ("cub", "cub-originals", [40, 24])]
)
def test_real_photos_go_through_training_and_evaluation(
    kind, name, counts, shared, tmp_path, capsys
):
    data = prepare(kind, shared(f"data/{name}"), tmp_path / "data")
    assert [len(stock(data, split)) for split in ("train", "test")] == counts
    run = train(tmp_path / "run", data, *QUICK, "--steps", 2).path
    capsys.readouterr()
    assert command("evaluate", run, "--data", data, "--samples", 4, "--json") == 0
    assert all(map(math.isfinite, json.loads(capsys.readouterr().out)["metrics"].values()))


def test_inspect_counts_describes_draws_and_verifies(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos = list_shapes(5, 2)
    photos["train"][0] = replace(photos["train"][0], captions=("wings " * 80, "short"))
    write_dataset(
        "shapes", photos | {"test": photos["test"] + photos["train"][1:2]}, tmp_path / "d"
    )
    assert command("inspect", "d", "--json") == 0
    splits = json.loads(capsys.readouterr().out)["splits"]
    assert [(s["samples"], s["captions"]) for s in splits.values()] == [(5, 6), (3, 3)]
    assert splits["train"]["looked_at"]["past_clip_limit"] == splits["test"]["also_in_train"] == 1
    assert splits["train"]["looked_at"]["shorter_side"]["median"] == 304
    assert Image.open("d-contact-sheet.png").width > 1000
    assert command("inspect", "d") == 0
    assert "train: 5 samples, 6 captions" in capsys.readouterr().out

    change_in_secret(tmp_path / "d/test-000000.tar", b"\xff\xd8\xff", b"\xff\xd8\x00")
    assert "test-000000.tar has changed" in refusal(capsys, "inspect", "d")
