"""`cafegan evaluate`, as a user runs it."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from forks import run_forked
from helpers import DINOV2, QUICK, command, copy_of, final_bytes, refusal, train, words
from PIL import Image, ImageFilter

from cafegan.config.metrics import METRICS
from cafegan.data.dataset import Dataset
from cafegan.data.images import decode
from cafegan.data.index import Index
from cafegan.data.leaks import check_unseen
from cafegan.data.sources.shapes import list_shapes
from cafegan.data.writer import write_dataset
from cafegan.evaluation.pictures import Crops
from cafegan.models.pixels import to_bytes
from cafegan.runs.folder import RunFolder
from cafegan.runs.scores import final_scores

long, slow = pytest.mark.long, pytest.mark.slow
ALL_BUT_OBJECTS = [name for name in METRICS if name != "object-fid"]
# A pixel rounded to the next byte moves a score near 0, as diversity is here, by a large share.
ROUNDING = {"rel": 1e-4, "abs": 1e-5}


@pytest.fixture
def evaluate(capsys):
    def result(*arguments):
        capsys.readouterr()
        assert command("evaluate", *arguments, "--json") == 0
        return json.loads(capsys.readouterr().out)

    return result


@pytest.fixture(scope="session")
def weights(seeded_weights):
    return "--weights", f"dinov2={DINOV2}", *(f"{k}={v}" for k, v in seeded_weights.items())


@pytest.fixture(scope="session")
def model(trained, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported") / "model"
    assert command("export", trained, "--out", out) == 0
    return out


def save_crops(data, out, side, change=lambda image: image, count=None):
    """A test split's centre crops as a folder of captioned pictures."""
    index = Index(Dataset.open(data).split("test"))
    out.mkdir()
    for row in range(count or len(index)):
        (image,) = Crops(index, side).images([row])
        change(Image.fromarray(to_bytes(image).numpy())).save(out / f"{row}.png")
        (out / f"{row}.txt").write_text(index.caption(row, 0))
    return out


@slow
def test_every_metric_says_how_it_was_made_and_ignores_batches_and_saving(
    model, shapes, weights, evaluate, tmp_path
):
    flags = "--data", shapes, *weights, "--metrics"
    saving = "--samples", 11, "--save-pictures", tmp_path / "out"
    first = evaluate(model, *saving, *flags, *ALL_BUT_OBJECTS)
    assert list(first["metrics"]) == list(first["protocols"]) == ALL_BUT_OBJECTS
    assert (first["step"], first["model"], len(first["content"])) == (6, str(model), 64)
    for protocol in first["protocols"].values():
        assert (protocol["samples"], protocol["seed"], protocol["real"]["split"]) == (11, 0, "test")
        assert protocol["network"]
    assert first["protocols"]["fid-galip"]["real"]["crops"] == 18
    assert first["protocols"]["fid-standard"]["real"]["crops"] == 9
    assert any("Not comparable" in note and "fid-galip" in note for note in first["notes"])

    again = evaluate(model, "--samples", 11, "--batch-size", 3, *flags, *ALL_BUT_OBJECTS)
    assert again["metrics"] == pytest.approx(first["metrics"], **ROUNDING)
    rounded = ["fid-standard", "fd-dinov2", "clipsim", "lpips"]
    saved = evaluate(tmp_path / "out", *flags, *rounded)["metrics"]
    assert saved == pytest.approx({name: first["metrics"][name] for name in rounded}, rel=1e-5)


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=long), pytest.param(3, marks=slow)])
def test_ranks_share_an_uneven_count_and_give_the_same_scores(
    ranks, model, shapes, weights, evaluate, tmp_path
):
    metrics = ALL_BUT_OBJECTS if ranks == 2 else ["fid-galip", "recall", "r-precision", "diversity"]
    # One picture at a time gives every rank the very same features.
    flags = (
        model,
        "--data",
        shapes,
        "--samples",
        7,
        "--batch-size",
        1,
        *weights,
        "--metrics",
        *metrics,
    )
    call = "cafegan", "evaluate", *flags, "--json"
    shared = run_forked(*call, ranks=ranks, CAFEGAN_CACHE=str(tmp_path)).stdout
    assert json.loads(shared)["metrics"] == pytest.approx(evaluate(*flags)["metrics"], **ROUNDING)


@long
def test_accelerate_launches_it(model, shapes, evaluate):
    flags = model, "--data", shapes, "--samples", 5
    launch = sys.executable, "-m", "accelerate.commands.launch", "-m", "cafegan", "evaluate"
    launched = subprocess.run(words(*launch, *flags, "--json"), check=True, stdout=subprocess.PIPE)
    assert json.loads(launched.stdout)["metrics"] == pytest.approx(
        evaluate(*flags)["metrics"], 1e-4
    )


@pytest.mark.slow
def test_the_real_photos_score_perfectly(shapes, weights, evaluate, tmp_path):
    names = "fid-galip", "fd-dinov2", "precision", "recall", "lpips", "clipsim", "clipsim-shuffled"
    folder = save_crops(shapes, tmp_path / "real", 64)
    scores = evaluate(folder, "--data", shapes, *weights, "--metrics", *names)["metrics"]
    assert [scores[name] for name in names[:5]] == pytest.approx([0, 0, 1, 1, 0], abs=1e-2)
    assert scores["clipsim"] > scores["clipsim-shuffled"] + 0.02


@pytest.mark.slow
def test_statistics_files_are_the_fields_and_keep_their_protocol(
    model, shapes, weights, evaluate, tmp_path, capsys
):
    ours, foreign = tmp_path / "ours.npz", tmp_path / "foreign.npz"
    flags = model, "--data", shapes, "--samples", 4, *weights, "--metrics"
    first = evaluate(*flags, "fid-galip", "--save-statistics", ours)
    with np.load(ours) as arrays:
        np.savez(foreign, mu=arrays["mu"], sigma=arrays["sigma"])
    again = evaluate(*flags, "fid-galip", "--reference", ours)
    assert (again["metrics"], again["protocols"]) == (first["metrics"], first["protocols"])
    named = "--reference", foreign, "--reference-protocol", "fid-galip"
    assert evaluate(*flags, "fid-galip", *named)["metrics"] == first["metrics"]

    def message(*more):
        return refusal(capsys, "evaluate", *flags, *more)

    assert "for fid-galip, and cannot score fid-clean" in message("fid-clean", "--reference", ours)
    assert "--reference-protocol" in message("fid-galip", "--reference", foreign)
    assert "2048 features" in message("fd-dinov2", *named[:3], "fd-dinov2")
    assert "overwritten" in message("fid-galip", "--save-statistics", ours)
    assert "Cannot write" in message("fid-galip", "--save-statistics", ours / "inside.npz")
    assert "past the limit" in message("fid-galip", "--samples", 10**12)
    np.savez(foreign, mu=np.array([print]), sigma=np.eye(1))
    assert "is not an .npz" in message("fid-galip", *named)
    foreign.write_text("mu,sigma")
    assert "is not an .npz" in message("fid-galip", *named)


def test_training_photos_are_refused_unless_asked_for_by_name(
    model, shapes, evaluate, tmp_path, capsys
):
    photos = list_shapes(60, 9)
    splits = {"train": photos["train"][54:], "test": photos["test"] + photos["train"][:1]}
    write_dataset("shapes", splits, leaky := tmp_path / "leaky")
    flags = "--samples", 2, "--metrics", "clipsim", "--data"
    assert "1 of the 10 photos" in refusal(capsys, "evaluate", model, *flags, leaky)
    assert (
        "Scored on the train split." in evaluate(model, *flags, shapes, "--split", "train")["notes"]
    )

    # A fine-tuned model remembers what its parent saw, and so does a run that scores itself.
    child = "--init", model, *QUICK, "--steps", 1
    assert "1 of the 10 photos" in refusal(
        capsys, "train", "--run", tmp_path / "scored", "--data", leaky, *child, "--eval-every", 1
    )
    tuned = train(tmp_path / "tuned", leaky, *child).path
    assert "1 of the 10 photos" in refusal(capsys, "evaluate", tuned, *flags, leaky)
    ids = np.arange(2000, dtype=np.uint64)
    assert "2 of the 2,000" in check_unseen(ids[:2], ids, "")[0]


def test_a_run_keeps_its_scores(trained, shapes, evaluate, tmp_path):
    run = RunFolder(copy_of(trained, tmp_path))
    result = evaluate(run.path, "--data", shapes, "--samples", 3, "--metrics", "clipsim")
    assert [score.value for score in final_scores(run)] == [result["metrics"]["clipsim"]]
    assert f"{result['metrics']['clipsim']:.4f}" in run.report_file.read_text()
    # A model that only lies in the run's folder is not the run's.
    assert command("export", trained, "--out", run.path / "others/model") == 0
    evaluate(run.path / "others/model", "--data", shapes, "--samples", 2, "--metrics", "clipsim")
    assert [score.value for score in final_scores(run)] == [result["metrics"]["clipsim"]]


def test_the_pictures_of_sample_are_scored_without_their_grid(model, evaluate, tmp_path):
    assert command("sample", model, "a circle", "--out", tmp_path, "a square", "--count", 2) == 0
    assert evaluate(tmp_path, "--metrics", "clipsim")["samples"] == 4


@pytest.mark.usefixtures("quick_judge")
def test_no_change_of_scoring_loses_the_best_checkpoint(shapes, tmp_path):
    run = train(tmp_path, shapes, *QUICK, "--steps", 1, "--eval-every", 1, "--eval-samples", 2)
    sparing = "--milestones", 0, "--keep-checkpoints", 1
    train(tmp_path, shapes, "--steps", 3, "--eval-samples", 3, *sparing)
    assert run.checkpoints()[0].step == 1


@pytest.mark.usefixtures("quick_judge")
def test_scoring_during_training_changes_no_weight(trained, shapes, evaluate, tmp_path):
    run = train(tmp_path, shapes, *QUICK, "--steps", 6, "--eval-every", 3, "--eval-samples", 4)
    assert final_bytes(run.path) == final_bytes(trained)
    last = run.checkpoints()[-1]
    later = evaluate(last.path, "--data", shapes, "--metrics", "fid-galip")
    assert later["metrics"] == pytest.approx(last.scores["metrics"], rel=1e-4)
    assert later["protocols"] == last.scores["protocols"]


def test_what_a_folder_lacks_is_named(shapes, weights, evaluate, tmp_path, capsys):
    folder = save_crops(shapes, tmp_path / "pictures", 64, count=3)
    Image.new("L", (90, 40)).save(folder / "other.JPG")
    itself = evaluate(folder, "--reference", folder, "--metrics", "fid-galip")
    assert (itself["samples"], itself["metrics"]["fid-galip"] < 0.01) == (4, True)

    def message(*flags):
        return refusal(capsys, "evaluate", folder, *weights, *flags)

    assert "needs real photos" in message()
    assert "other.JPG has no caption" in message("--data", shapes)
    assert "holds 4 picture(s)" in message("--data", shapes, "--samples", 5)
    (folder / "other.txt").write_text("nobody's caption")
    assert "nothing to compare" in message("--data", shapes, "--metrics", "lpips")
    assert "two or more pictures of one" in message("--metrics", "diversity")
    (folder / "1.png").write_bytes((folder / "1.png").read_bytes()[:200])
    assert "1.png" in message("--data", shapes)


@long
def test_scores_on_birds_follow_damage_and_captions(shared, evaluate, tmp_path):
    data, rng = tmp_path / "cub", np.random.default_rng(0)
    assert command("prepare", "cub", shared("data/cub-50"), "--out", data) == 0
    real = save_crops(data, tmp_path / "real", 256, count=100)

    def fid(name, change):
        folder = save_crops(data, tmp_path / name, 256, change, count=100)
        return evaluate(folder, "--reference", real, "--metrics", "fid-galip")["metrics"][
            "fid-galip"
        ]

    def noisy(deviation):
        noise = deviation * rng.standard_normal((256, 256, 3))
        return lambda image: Image.fromarray((image + noise).clip(0, 255).astype(np.uint8))

    same = fid("same", lambda image: image)
    blurred = [
        fid(f"b{r}", lambda x, r=r: x.filter(ImageFilter.GaussianBlur(r))) for r in (1, 2, 4)
    ]
    speckled = [fid(f"n{deviation}", noisy(deviation)) for deviation in (8, 24, 64)]
    names = "fid-galip", "clipsim", "clipsim-shuffled", "r-precision"
    true = evaluate(real, "--data", data, "--samples", 50, "--metrics", *names)["metrics"]
    captions = {path: path.read_text() for path in real.glob("*.txt")}
    for path, caption in zip(captions, rng.permutation(list(captions.values())), strict=True):
        path.write_text(caption)
    shuffled = evaluate(real, "--samples", 50, "--metrics", *names[1:])["metrics"]
    print(same, blurred, speckled, true, shuffled)
    assert same < 0.01
    assert all(np.diff([same, *series]).min() > 3 for series in (blurred, speckled))
    assert 0 < true["fid-galip"] < 200
    assert true["clipsim"] > max(shuffled["clipsim"], true["clipsim-shuffled"]) + 0.02
    assert true["r-precision"] > shuffled["r-precision"] + 0.1


@long
def test_object_fid_minds_the_objects_and_not_the_background(shared, evaluate, tmp_path):
    assert command("prepare", "coco", shared("data/coco-100"), "--out", tmp_path / "coco") == 0
    index = Index(Dataset.open(tmp_path / "coco").split("test"))
    for sample in [n for n in range(len(index)) if index.record(n)["boxes"]]:
        photo = decode(index.image(sample))
        blurred, mask = photo.filter(ImageFilter.GaussianBlur(6)), Image.new("1", photo.size)
        for left, top, width, height in index.record(sample)["boxes"]:
            mask.paste(1, tuple(map(round, (left, top, left + width, top + height))))
        versions = (
            photo,
            Image.composite(blurred, photo, mask),
            Image.composite(photo, blurred, mask),
        )
        for name, image in zip(("real", "objects", "background"), versions, strict=True):
            (tmp_path / name).mkdir(exist_ok=True)
            image.save(tmp_path / name / f"{sample}.png")
    flags = "--reference", tmp_path / "real", "--metrics", "object-fid"
    objects, background = (
        evaluate(tmp_path / name, *flags)["metrics"].get("object-fid", torch.inf)
        for name in ("objects", "background")
    )
    print(objects, background)
    assert objects > 2 * background


def test_pictures_without_objects_get_a_note_and_no_figure(shapes, evaluate, tmp_path, monkeypatch):
    real = save_crops(shapes, tmp_path / "real", 64, count=2)
    rows = iter([0, 2])  # The pictures' pass comes first, and then the real photos'.
    monkeypatch.setattr(
        "cafegan.metrics.objects.Objects.forward", lambda *_: torch.eye(2048)[: next(rows)]
    )
    monkeypatch.setenv("CAFEGAN_CACHE", str(tmp_path / "cache"))
    result = evaluate(real, "--reference", real, "--metrics", "object-fid", "clipsim")
    assert list(result["metrics"]) == ["clipsim"]
    assert "The detector found 0 objects in the pictures." in result["notes"]
