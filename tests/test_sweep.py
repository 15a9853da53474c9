"""`sweep`, as far as it goes without Slurm."""

import csv
import json
import re
import subprocess

import pytest
import yaml
from filelock import FileLock
from helpers import (
    CAFEGAN,
    DINOV2,
    QUICK,
    command,
    every_line_once,
    logged_steps,
    refusal,
    spawn,
    wait_until,
)
from hypothesis import given
from hypothesis import strategies as st
from made_runs import as_if_trained, score

from cafegan.cluster.sweep.folder import Sweep
from cafegan.cluster.sweep.grid import Grid
from cafegan.cluster.sweep.plan import Plan, folder_name
from cafegan.data.dataset import Dataset
from cafegan.data.sources.shapes import list_shapes
from cafegan.data.writer import write_dataset
from cafegan.errors import UserError
from cafegan.runs.scores import final_scores

CHEAP = *QUICK, "--eval-samples", 4, "--metrics", "clipsim"


@pytest.fixture(autouse=True)
def no_slurm(monkeypatch, tmp_path):
    monkeypatch.setattr("cafegan.cluster.slurm.installed", lambda: False)
    monkeypatch.delenv("CAFEGAN_CLUSTER", raising=False)
    monkeypatch.chdir(tmp_path)


def grid_file(folder, text):
    (folder / "grid.yaml").write_text(text)
    return str(folder / "grid.yaml")


def test_lists_are_crossed_with_each_other_and_with_named_rows(tmp_path):
    text = """
    Batch-Size: 8
    optim: {lr-g: [1e-4, 2e-4]}
    model.discriminator.taps: [0, 1]
    rows:
      plain:
      wide:
        model.generator.channels: [[8, 8], [16, 8]]
    metrics: CLIPSIM
    """
    grid = Grid.read(grid_file(tmp_path, text))
    assert grid.shared == {"batch_size": "8", "model.discriminator.taps": ["0", "1"]}
    assert grid.metrics == ("clipsim",)
    assert list(grid.rows)[:2] == ["plain, optim.lr-g=1e-4", "plain, optim.lr-g=2e-4"]
    assert len(grid.rows) == 6
    assert grid.rows["wide, model.generator.channels=16 8, optim.lr-g=1e-4"] == {
        "model.generator.channels": ["16", "8"],
        "optim.lr_g": "1e-4",
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "sets nothing"),
        ("recipe: [a", "not valid YAML"),
        ("- galip", "name: value"),
        ("steps: 1\nlr_g: [1, 2]", "line 2. Did you mean 'optim.lr_g'"),
        ("seed: [1, 2]", "Give --seeds"),
        ("steps: []", "is empty"),
        ("steps: [1, 1]", "twice"),
        ("steps: 1\nsteps: 2", "second time"),
        ("steps: &loop [*loop]", "plain value"),
        ("steps: 1\nmetrics: [clipsin]", "Did you mean 'clipsim'"),
        ("steps: [1, 2]\nrows: {a: {steps: 3}}", "Keep one"),
        (f"steps: {list(range(40))}\nbatch_size: {list(range(40))}", "1,600 rows"),
        ("optim.lr_g: [1e-4, 0.0001]", "are the same"),
        ("optim.lr_g: [1e-4, fast]", "In the row 'optim.lr-g=fast': --optim.lr-g cannot be"),
        ("batch_size: [4, 8]", "rows set --batch-size"),
        ("model.clip.image_size: [64, 70]", "multiple of 32"),
    ],
)
def test_a_grid_that_cannot_work_is_refused_whole(tmp_path, shapes, capsys, text, cause):
    sweep = "sweep", grid_file(tmp_path, text), *CHEAP, "--data", shapes, "--out", "out"
    assert cause in refusal(capsys, *sweep)
    assert not (tmp_path / "out").exists()


def test_mistakes_in_the_command_are_refused(tmp_path, shapes, capsys):
    def refused(*flags, grid="projection"):
        return refusal(capsys, "sweep", grid, *CHEAP, "--out", "out", *flags)

    assert "ablation, learning, projection, text-encoder" in refused(grid="ablaton")
    assert "needs --data" in refused()
    assert "names its own runs" in refused("--data", shapes, "--run", "run")
    assert "no sbatch" in refused("--data", shapes, "--nodes", 1)
    assert "no sweep" in refused("--data", shapes, "--out", shapes)
    write_dataset("shapes", list_shapes(8, 0), train_only := tmp_path / "train-only")
    assert "no test split" in refused("--data", train_only)
    assert not (tmp_path / "out").exists()
    with FileLock(tmp_path / "out/.lock"):
        assert "Another `sweep`" in refused("--data", shapes)


@pytest.mark.parametrize(
    ("name", "rows"), [("ablation", 8), ("projection", 2), ("text-encoder", 4), ("learning", 3)]
)
def test_the_shipped_grids_resolve(tmp_path, shapes, name, rows):
    grid = Grid.read(name)
    plan = Plan.of(grid, {"data": shapes, "batch_size": 4}, 3, grid.metrics, tmp_path / "out")
    configs = [config for _, config in plan.unfinished()]
    assert len({config.model for config in configs}) == rows
    assert len({config.run for config in configs}) == 3 * rows


@given(st.lists(st.text(min_size=1) | st.text("aA_, ./-", min_size=1), min_size=2, unique=True))
def test_each_label_has_a_safe_folder_of_its_own(labels):
    names = list(map(folder_name, labels))
    assert len(set(names)) == len(labels)
    assert all(re.fullmatch(r"[a-z0-9=+][a-z0-9.=+_@-]{0,110}", name) for name in names)


def test_each_task_of_the_array_runs_its_own_job(tmp_path, shapes, capsys):
    out = tmp_path / 'it\'s "100%a" $(touch pwned)'
    flags = "--data", shapes, "--out", out, "--seeds", 2, "--nodes", 1, "--at-once", 3, "--dry-run"
    assert command("sweep", "projection", *CHEAP, *flags) == 0
    script = capsys.readouterr().out
    assert "#SBATCH --array=0-3%3" in script and not out.exists()
    job = out / "runs/frozen/seed-1/jobs/001"
    job.mkdir(parents=True)
    (job / "job.sh").write_text("echo mine")
    subprocess.run(["/bin/bash", "-c", script], env={"SLURM_ARRAY_TASK_ID": "2"}, check=True)
    assert (job / "job.log").read_text() == "mine\n"
    assert not list(tmp_path.rglob("pwned"))


class TestAFinishedSweep:
    """Two rows and two seeds, made without training."""

    @pytest.fixture(autouse=True)
    def finished(self, tmp_path, shapes):
        self.out, self.shapes = tmp_path / "out", shapes
        self.settings = {"data": shapes, "size": "tiny", "steps": 10, "optim.lr_d": 0.1}
        plan = self.plan()
        plan.sweep.save()
        for goal, config in plan.unfinished():
            run = as_if_trained(config, Dataset.open(shapes).split("train").fingerprint)
            score(run, "clipsim", config.seed, goal.samples, content=goal.scored_on)

    def plan(self, seeds=2, metrics=("clipsim",), grid="projection", weights=None, **changes):
        chosen = {k: v for k, v in (self.settings | changes).items() if v is not None}
        return Plan.of(Grid.read(grid), chosen, seeds, metrics, self.out, weights)

    def left(self, **changes):
        return [(goal.label, config.seed) for goal, config in self.plan(**changes).unfinished()]

    def test_the_same_command_only_gives_the_table(self, capsys):
        flags = "--data", self.shapes, "--size", "tiny", "--steps", 10, "--optim.lr-d", "1e-1"
        sweep = "sweep", "projection", "--seeds", 2, "--out", self.out, "--metrics", "clipsim"
        assert command(*sweep, *flags, "--workers", 3) == 0
        assert capsys.readouterr().out.count("2 finished  0.5000 ± 0.7071") == 2
        assert not list(self.out.rglob("jobs"))
        assert command("status", self.out, "--json") == 0
        assert len(json.loads(capsys.readouterr().out)["runs"]) == 4

    def test_more_seeds_and_more_rows_are_added(self, tmp_path):
        assert self.left(seeds=3) == [("frozen", 2), ("projected", 2)]
        rows = {"frozen": {"model.generator.project_text": False}, "new": {"recipe": "galip"}}
        grid = grid_file(tmp_path, yaml.safe_dump({"rows": rows}))
        assert self.left(grid=grid) == [("new", 0), ("new", 1)]

    def test_a_longer_sweep_does_not_count_the_shorter_runs(self):
        assert len(self.left(steps=20)) == 4
        table, _ = self.plan(steps=20).sweep.write_results()
        assert [[cell.text for cell in row[1:]] for row in table.rows] == [["2 stopped", "n/a"]] * 2

    def test_only_missing_scores_are_made(self):
        for changes, wanted in (
            ({"metrics": ["clipsim", "fid-galip"]}, ["fid-galip"]),
            ({"eval_samples": 77}, ["clipsim"]),
        ):
            plan = self.plan(**changes)
            commands = [plan.sweep.scoring(config) for _, config in plan.unfinished()]
            assert [words[words.index("--metrics") + 1 :] for words in commands] == [wanted] * 4

    @pytest.mark.parametrize(
        ("changes", "cause"),
        [
            ({"optim.lr_d": None, "seeds": 3}, "with --optim.lr-d 0.1, not 0.001"),
            ({"precision": "bf16"}, "with --precision auto, not bf16"),
            ({"steps": 5}, "Give --steps 10 or more"),
        ],
    )
    def test_other_settings_are_refused(self, changes, cause):
        with pytest.raises(UserError, match=cause):
            self.plan(**changes)

    def test_a_network_that_has_scored_a_run_stays_the_sweeps(self):
        self.plan(metrics=["fd-dinov2"], weights={"dinov2": DINOV2}).sweep.save()
        plan = self.plan(metrics=["diversity"])
        assert f"--weights=dinov2={DINOV2}" in plan.sweep.scoring(plan.unfinished()[0][1])
        with pytest.raises(UserError, match=f"scored with {DINOV2}"):
            self.plan(weights={"dinov2": "facebook/dinov2-base"})

    def test_a_setting_that_is_newer_than_the_sweep_cannot_change_either(self):
        sweep = Sweep.open(self.out)
        for settings in sweep.manifest.settings.values():
            del settings["optim.orthogonalise"]
        sweep.save()
        assert self.left() == []
        with pytest.raises(UserError, match=r"with --optim\.orthogonalise false, not true"):
            self.plan(**{"optim.orthogonalise": True})

    def test_other_data_is_refused(self, tmp_path):
        write_dataset("shapes", list_shapes(16, 2), other := tmp_path / "other")
        with pytest.raises(UserError, match="on other data"):
            self.plan(data=other)


@pytest.mark.slow
def test_a_failed_row_does_not_stop_the_others(tmp_path, shapes, capsys):
    grid = grid_file(tmp_path, "rows: {wild: {optim.lr_d: 1e30}, '=tame <b>': {}}")
    sweep = "sweep", grid, *CHEAP, "--data", shapes, "--steps", 2, "--out", "out"
    sweep += "--at-once", 2
    assert "1 of 2 runs did not finish. wild/seed-0: Training became non-finite" in refusal(
        capsys, *sweep, status=1
    )
    wild, tame = Sweep.open(tmp_path / "out").all_runs()
    begun = (tame.path / "jobs/current.yaml").stat().st_mtime
    assert begun < (wild.path / "run.json").stat().st_mtime, "They went at once."
    with (tmp_path / "out/table.csv").open() as file:
        table = [(line["model"], line["runs"], line["mean"]) for line in csv.DictReader(file)]
    (clipsim,) = final_scores(tame)
    assert table == [("wild", "1 failed", ""), ("'=tame <b>", "1 finished", str(clipsim.value))]
    assert (clipsim.step, clipsim.protocol["samples"]) == (2, 4)
    assert "non-finite" in (tmp_path / "out/report.html").read_text()
    assert command(*sweep, "--dry-run") == 0
    assert capsys.readouterr().out == f"{wild.path}\n"


@pytest.mark.long
def test_an_interrupted_sweep_saves_and_goes_on(tmp_path, shapes):
    sweep = "sweep", "projection", *CHEAP, "--data", shapes, "--out", "out", "--local", "--nodes", 2
    process = spawn(*CAFEGAN, *sweep, "--steps", 10**6, log=tmp_path / "log")
    first, second = (tmp_path / f"out/runs/{row}/seed-0" for row in ("frozen", "projected"))
    try:
        wait_until(lambda: logged_steps(first))
    finally:
        process.terminate()
    assert process.wait(timeout=120) == 1
    assert "1 stopped" in (tmp_path / "out/table.md").read_text() and not logged_steps(second)
    steps = logged_steps(first)[-1] + 1
    assert command(*sweep, "--steps", steps) == 0
    assert every_line_once(first, steps) and every_line_once(second, steps)
    assert f"steps {steps - 1} to {steps}" in (first / "jobs/002/job.log").read_text()
