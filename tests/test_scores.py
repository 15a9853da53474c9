"""A score belongs to its weights and its protocol, and what was scored is never deleted."""

import csv
import gc
import json
import random
import shutil
import weakref
from functools import cache

import pytest
import torch
from helpers import QUICK, command, train
from made_runs import made_checkpoint, made_run
from PIL import Image

from cafegan.config.resolve import resolve
from cafegan.data.dataset import Dataset
from cafegan.data.index import Index
from cafegan.data.sources.shapes import list_shapes
from cafegan.data.writer import write_dataset
from cafegan.evaluation.pictures import Drawn
from cafegan.inference.model import Model
from cafegan.runs.folder import RunFolder
from cafegan.runs.selection import expendable, select
from cafegan.runs.stored import find_model
from cafegan.storage import file_hash

SPARING = "--checkpoint-every", 1, "--keep-checkpoints", 1
pytestmark = pytest.mark.usefixtures("quick_judge")


@pytest.fixture
def evaluate(capsys):
    def result(*arguments, metrics=("fid-galip",)):
        capsys.readouterr()
        assert command("evaluate", *arguments, "--metrics", *metrics, "--json") == 0
        return json.loads(capsys.readouterr().out)

    return result


@pytest.fixture(scope="module")
def with_val(tmp_path_factory):
    photos, out = list_shapes(54, 18), tmp_path_factory.mktemp("data") / "three-splits"
    splits = {"train": photos["train"], "val": photos["test"][:9], "test": photos["test"][9:]}
    write_dataset("shapes", splits, out)
    return out


def table_of(folder, *runs):
    assert command("report", *runs, "--out", folder / "t.csv", "--out", folder / "t.md") == 0
    with (folder / "t.csv").open() as file:
        lines = [line for line in csv.DictReader(file) if line["metric"]]
    return lines, (folder / "t.md").read_text()


def steps_of(run):
    return [checkpoint.step for checkpoint in RunFolder(run).checkpoints()]


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(0, marks=pytest.mark.slow),
        *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 9)),
    ],
)
def test_any_history_leaves_true_tables_and_every_protected_checkpoint(
    seed, tmp_path, shapes, with_val, evaluate
):
    chance, datasets = random.Random(seed), {data.name: data for data in (shapes, with_val)}
    # By run: the steps that must stay, and each evaluation's hash of the weights and score.
    protected, owed, checked = {}, {}, 0

    def reach(run, total, *flags):
        first = max(steps_of(run), default=0)
        assert command("train", "--run", run, "--steps", total, *flags) == 0
        ends = {total, -(-total // 2)}
        protected[run] |= {step for step in ends if step > first or step == total}

    def new():
        protected[run := tmp_path / f"run-{len(protected)}"], owed[run] = set(), set()
        flags = *QUICK, *SPARING, "--milestones", 2, "--data", chance.choice([shapes, with_val])
        flags += "--eval-every", 2, "--eval-samples", 4, "--seed", len(protected)
        reach(run, chance.randint(2, 4), *flags, "--select-on", chance.choice(["val", "test"]))

    def extend(run):
        # Another precision gives a step that is trained again other weights.
        precision = chance.choice(["float32", "bf16"])
        reach(run, steps_of(run)[-1] + chance.randint(1, 3), "--precision", precision)

    def score(run):
        model = chance.choice([run, run, chance.choice(RunFolder(run).checkpoints()).path])
        flags = "--data", chance.choice(list(datasets.values())), "--samples", chance.choice([4, 6])
        flags += chance.choice([(), ("--truncation", 0.1), ("--crop-size", 32), ("--seed", 1)])
        result = evaluate(model, *flags)
        protected[run].add(result["step"])
        owed[run].add((result["content"], result["metrics"]["fid-galip"]))

    def copy(run):
        shutil.copytree(run, twin := tmp_path / f"run-{len(protected)}")
        protected[twin], owed[twin] = set(protected[run]), set(owed[run])

    def delete(run):
        if len(saved := RunFolder(run).checkpoints()) > 1:
            shutil.rmtree((gone := chance.choice([saved[-1], *saved])).path)
            protected[run].discard(gone.step)
            if gone == saved[-1]:
                reach(run, gone.step, "--precision", chance.choice(["float32", "bf16"]))

    @cache
    def fresh(weights, text):
        protocol = json.loads(text)
        files = tmp_path.glob("run-*/checkpoints/step-*/generator.safetensors")
        found = next(file.parent for file in files if file_hash(file) == weights)
        alone = shutil.copytree(found, tmp_path / "alone", dirs_exist_ok=True)
        flags = "--data", datasets[protocol["data"]], "--split", protocol["real"]["split"]
        flags += "--samples", protocol["samples"], "--seed", protocol["seed"]
        flags += "--crop-size", protocol["real"]["crop_size"]
        flags += "--truncation", protocol.get("truncation", "auto")
        return evaluate(alone, *flags)["metrics"]["fid-galip"]

    def report(*runs):
        shown = set()
        for line in table_of(tmp_path, *runs)[0]:
            protocol = json.loads(line["protocol"])
            hashes = [weights["sha256"] for weights in protocol.pop("of")]
            values = [fresh(weights, json.dumps(protocol)) for weights in hashes]
            assert float(line["mean"]) == pytest.approx(sum(values) / len(values), rel=1e-4)
            shown |= set(zip(hashes, values, strict=True))
        if len(runs) == 1:
            stands_for = file_hash(find_model(runs[0]).weights_file)
            assert {weights for weights, _ in shown} <= {stands_for}
            for weights, value in owed[runs[0]]:
                assert weights != stands_for or pytest.approx(value, 1e-4) in [v for _, v in shown]
        return len(shown)

    new()
    actions = [extend, score, copy, delete] * 2 + [score] * 4
    chance.shuffle(actions)
    for number, act in enumerate(actions):
        act(run := chance.choice(list(protected)))
        if number == 4:
            new()
        checked += report(run) + report(*protected)
        assert {run: steps - set(steps_of(run)) for run, steps in protected.items()} == {
            run: set() for run in protected
        }
    assert checked > 5


def scored(checkpoint, value, split="test", metric="fid-galip", samples=4):
    protocol = {"samples": samples, "real": {"split": split}}
    result = {"metrics": {metric: value}, "protocols": {metric: protocol}, "notes": []}
    checkpoint.write_scores(result)


def test_the_newest_the_best_and_the_milestones_are_kept_however_long_the_run_grows(tmp_path):
    def saved(steps, total):
        config = resolve({"run": tmp_path, "data": "birds", "steps": total, "milestones": 3})
        return [made_checkpoint(config, step) for step in steps]

    def pruned():
        for checkpoint in expendable(RunFolder(tmp_path), newest=2, train_samples=1):
            checkpoint.delete()
        return steps_of(tmp_path)

    first = saved(range(10, 101, 10), total=100)
    scored(first[0], 1.0, samples=9), scored(first[1], 5.0), scored(first[5], 9.0)
    first[2].keep()
    assert pruned() == [10, 20, 30, 40, 70, 90, 100]
    saved(range(200, 901, 100), total=900)
    assert pruned() == [10, 20, 30, 40, 70, 100, 300, 600, 800, 900]


@pytest.mark.parametrize(
    ("settings", "split", "step"),
    [
        ({}, "test", 10),
        ({}, "val", 2),
        ({"select_on": "test"}, "test", 2),
        ({"select_on": "last"}, "val", 10),
        ({"select_metric": "clipsim"}, "val", 6),
    ],
)
def test_the_reported_split_chooses_only_when_asked(tmp_path, settings, split, step):
    run = made_run(tmp_path / "run", **settings)
    config = run.checkpoints()[0].config
    for number, value in ((2, 1.0), (4, float("nan")), (6, 3.0)):
        scored(made_checkpoint(config, number), value, split, config.select_metric)
    assert select(run).checkpoint.step == find_model(run.path).description.step == step
    assert ("chosen on the test split" in table_of(tmp_path, run.path)[1]) == (
        "select_on" in settings and split == "test"
    )


def test_training_scores_a_val_split_and_the_table_shows_only_the_test_split(
    with_val, evaluate, tmp_path
):
    flags = "--steps", 2, "--eval-every", 1, "--eval-samples", 4, "--select-metric", "KID"
    run = train(tmp_path / "run", with_val, *QUICK, *flags)
    protocols = run.checkpoints()[-1].scores["protocols"]
    assert {name: p["real"]["split"] for name, p in protocols.items()} == {
        "kid": "val",
        "fid-galip": "val",
    }
    assert table_of(tmp_path, run.path)[0] == []
    evaluate(run.path, "--data", with_val)
    (line,), text = table_of(tmp_path, run.path)
    assert json.loads(line["protocol"])["real"]["split"] == "test"
    assert "best checkpoint by kid on the val split" in text


def test_a_winner_lapses_when_later_steps_are_not_scored_against_it(tmp_path):
    run = made_run(tmp_path / "run", eval_every=4)
    config = run.checkpoints()[0].config
    scored(made_checkpoint(config, 2), 1.0, "val")
    assert select(run).checkpoint.step == 10
    scored(later := made_checkpoint(config, 8), 2.0, "val")
    assert select(run).checkpoint.step == 2
    scored(later, 2.0, "test")
    assert select(run).checkpoint.step == 10


def test_a_run_without_its_last_checkpoint_counts_in_no_mean(tmp_path):
    run = made_run(tmp_path / "run")
    scored(made_checkpoint(run.checkpoints()[0].config, 2), 1.0)
    run.checkpoints()[-1].delete()
    lines, text = table_of(tmp_path, run.path)
    assert lines == [] and "1 stopped" in text


def test_one_reference_with_other_captions_is_another_score(
    trained, shapes, with_val, evaluate, tmp_path
):
    run, file = shutil.copytree(trained, tmp_path / "run"), tmp_path / "a.npz"
    evaluate(run, "--samples", 4, "--data", shapes, "--save-statistics", file)
    for data in ((shapes,), (shapes, "--split", "train"), (with_val,)):
        evaluate(run, "--samples", 4, "--reference", file, "--data", *data)
    assert sorted(line["metric"] for line in table_of(tmp_path, run)[0]) == [
        "fid-galip (a.npz, captions of shapes's train split)",
        "fid-galip (a.npz, captions of three-splits's test split)",
        "fid-galip (shapes)",
    ]


def test_headings_say_what_differs(trained, shapes, with_val, evaluate, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    flags = run, "--samples", 4, "--data"
    evaluate(*flags, shapes), evaluate(*flags, shapes, "--truncation", 0.1)
    evaluate(*flags, with_val)
    evaluate(*flags, shapes, "--weights", "dinov2=facebook/dinov2-small", metrics=["fd-dinov2"])
    assert [line["metric"] for line in table_of(tmp_path, run)[0]] == [
        "fid-galip (shapes)",
        "fid-galip (shapes, truncation 0.1)",
        "fid-galip (three-splits)",
        "fd-dinov2 (shapes, dinov2-small)",
    ]


def test_a_folder_scores_as_its_model_does_whatever_its_files_are_called(
    shapes, evaluate, tmp_path, capsys
):
    run = train(tmp_path / "run", shapes, *QUICK, "--model.crop-size", 72, "--steps", 0).path
    saving = "--samples", 12, "--save-pictures", (pictures := tmp_path / "pictures")
    drawn, saved = evaluate(run, "--data", shapes, *saving), evaluate(pictures, "--data", shapes)
    assert saved["protocols"] == drawn["protocols"]

    Image.effect_noise((300, 300), 50).save(pictures / "large.jpg")
    flags = pictures, "--data", shapes, "--samples", 11
    first = evaluate(*flags, metrics=["fid-galip", "kid"])
    (pictures / "large.jpg").rename(pictures / "0.jpg")
    assert evaluate(*flags, metrics=["fid-galip", "kid"]) == first
    assert command("evaluate", *flags[:3], "--metrics", "fid-galip") == 0
    said = capsys.readouterr().out
    assert "the test split of shapes, in crops of 64 px" in said
    assert "from 64 to 300 px" in said and "1 of the pictures are JPEGs" in said


def test_a_scoring_lets_go_of_its_graph_without_the_garbage_collector(trained, shapes):
    model, index = (
        Model(find_model(trained), torch.device("cpu")),
        Index(Dataset.open(shapes).split("test")),
    )
    gc.disable()
    try:
        drawn = Drawn(model.generator, model.text_encoder, index, 2, 0, None, True)
        drawn.images(range(2))
        alive = weakref.ref(drawn)
        del drawn
        assert alive() is None
    finally:
        gc.enable()
