"""Jobs on a real two-node Slurm."""

import csv
import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import (
    QUICK,
    ROOT,
    command,
    copy_of,
    every_line_once,
    final_bytes,
    logged_steps,
    refusal,
    wait_until,
    words,
)
from slurm_jobs import ENDLESS, Job, on_slurm, preempt, shell

from cafegan.cluster.status import status_of
from cafegan.cluster.sweep.folder import Sweep
from cafegan.runs.folder import RunFolder

long = pytest.mark.long
pytestmark = on_slurm


@pytest.mark.parametrize(
    "partition", [pytest.param("main", marks=pytest.mark.slow), pytest.param("polite", marks=long)]
)
def test_preemption_repeats_no_step_and_scancel_saves(slurm, tmp_path, shapes, capsys, partition):
    run = tmp_path / 'it\'s "100%j" $(touch pwned) `run`'
    job = Job(run, shapes, *ENDLESS, "--partition", partition, "--workers", 1)
    assert f"scancel {job.id}" in refusal(capsys, "submit", "--run", run)
    job.reach(5)
    preempt()
    job.cancel_once_it_trains_again()
    job.assert_no_step_was_repeated()
    assert status_of(run).restarts == 1
    assert job.log.count("Stopped and saved") == 2
    job.assert_same_as_undisturbed(tmp_path)
    assert not shell("squeue", "--noheader")
    assert not list(tmp_path.rglob("pwned"))


@long
def test_a_job_outlives_its_time_limit(slurm, tmp_path, shapes):
    job = Job(tmp_path / "run", shapes, *ENDLESS, "--time", 2, "--warning-seconds", 45)
    job.cancel_once_it_trains_again()
    assert "Requeueing" in job.log
    job.assert_no_step_was_repeated()
    job.assert_same_as_undisturbed(tmp_path)


@long
@pytest.mark.parametrize(("rank", "fault"), [(0, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_a_job_outlives_a_killed_or_frozen_rank(slurm, tmp_path, shapes, rank, fault):
    job = Job(tmp_path / "run", shapes, *ENDLESS, "--checkpoint-every", 10, "--hang-seconds", 20)
    job.reach(25)
    victim = job.rank(rank)
    victim.send_signal(fault)
    job.cancel_once_it_trains_again()
    assert not victim.is_running()
    assert int(re.findall(r"steps (\d+) to", job.log)[-1]) >= 10
    job.assert_same_as_undisturbed(tmp_path)


@long
def test_a_lone_frozen_rank_is_replaced_and_a_slow_save_outlasts_scancel(slurm, tmp_path, shapes):
    slow = "--ema.calibration-samples", 8192
    job = Job(tmp_path / "run", shapes, *ENDLESS, *slow, "--nodes", 1, "--hang-seconds", 10)
    job.reach(2)
    victim = job.rank(0)
    victim.suspend()
    wait_until(lambda: "The ranks hung" in job.log, every=0.5)
    wait_until(lambda: not victim.is_running(), seconds=10)
    job.cancel_once_it_trains_again()
    assert every_line_once(job.run, final_bytes(job.run)[0])


@long
@pytest.mark.parametrize("node", ["node1", "node2"])
def test_a_job_outlives_a_node(slurm, tmp_path, shapes, node):
    job = Job(tmp_path / "run", shapes, *ENDLESS, "--checkpoint-every", 10)
    job.reach(25)
    task = job.rank(int(node[-1]) - 1)
    daemons = {psutil.Process(int((slurm / f"slurmd-{node}.pid").read_text())), task.parent()}
    if node == "node1":  # The batch script runs there too.
        batch = int(
            shell("env", "SLURMD_NODENAME=node1", "scontrol", "listpids", job.id).split()[5]
        )
        daemons |= {p for p in psutil.Process(batch).parents() if p.name() == "slurmstepd"}
    for process in {*daemons, *(child for p in daemons for child in p.children(recursive=True))}:
        process.kill()
    wait_until(lambda: "down" in shell("sinfo", "-h", "-n", node, "-o", "%T"), every=1)
    subprocess.run(words("slurmd", "-N", node), check=True)
    job.cancel_once_it_trains_again()
    job.assert_same_as_undisturbed(tmp_path)


@long
def test_submit_with_no_other_flag_trains_the_demo(slurm, tmp_path):
    shell(sys.executable, ROOT / "launch/submit.py", "--nodes", 2)
    wait_until(lambda: status_of(tmp_path / "runs/demo").state == "finished", 900, every=2)
    assert status_of(tmp_path / "runs/demo").restarts == 0


@long
@pytest.mark.parametrize(("template", "ranks"), [("one-node", 1), ("many-nodes", 2)])
def test_the_sbatch_templates_finish(slurm, tmp_path, shapes, template, ranks):
    flags = *QUICK, "--data", shapes, "--run", tmp_path / "run", "--steps", 4
    shell("sbatch", "--wait", ROOT / f"slurm/{template}.sbatch", *flags)
    status = status_of(tmp_path / "run")
    assert (status.state, status.step) == ("finished", 4)
    assert f"{ranks} x cpu" in Path(status.log).read_text()


@long
def test_each_of_four_tasks_gets_its_own_gpu(slurm, tmp_path, shapes, capsys):
    assert command("submit", "--nodes", 2, "--partition", "gpu", "--dry-run") == 0
    assert "--gpus-per-node=2" in capsys.readouterr().out
    # The GPUs are make-believe, so each rank stops once it has said which one it has.
    job = Job(tmp_path / "run", shapes, "--partition", "gpu", "--device", "cuda")
    job.wait_for("failed")
    given = re.findall(r"Rank \d of 4: process \d+ on (gpu\d), GPU (\d)", job.log)
    assert sorted(given) == [(node, gpu) for node in ("gpu1", "gpu2") for gpu in "01"]
    assert "cuda" in status_of(job.run).cause.lower()


@pytest.mark.slow
def test_a_waiting_job_runs_the_code_as_it_was_submitted(slurm, tmp_path, shapes, capsys):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "cafegan", checkout / "cafegan")
    flags = *QUICK, "--data", shapes, "--run", tmp_path / "run", "--steps", 2
    shell(sys.executable, "-m", "cafegan", "submit", *flags, "--sbatch", "hold", cwd=checkout)
    (checkout / "cafegan/__init__.py").write_text("raise SystemExit('a later edit')")
    (snapshot,) = tmp_path.glob("run/jobs/*/code/cafegan/training/loop.py")
    snapshot.write_text(snapshot.read_text() + "print('from the snapshot')\n")
    status = status_of(tmp_path / "run")
    assert status.state == "queued"
    assert "A live job (pending)" in refusal(capsys, "train", *flags)
    shell("scontrol", "release", status.slurm_id)
    wait_until(lambda: status_of(tmp_path / "run").state == "finished", every=0.5)
    assert "from the snapshot" in Path(status.log).read_text()
    assert RunFolder(tmp_path / "run").checkpoints()[-1].step == 2


@pytest.mark.slow
def test_evaluate_runs_as_a_job_on_two_nodes(slurm, trained, shapes, tmp_path, capsys):
    checkpoint = shutil.copytree(RunFolder(trained).checkpoints()[-1].path, "it's $(touch pwned)")
    flags = (
        "evaluate",
        checkpoint,
        "--data",
        shapes,
        "--samples",
        5,
        "--metrics",
        "clipsim",
        "--json",
    )
    assert "does not exist" in refusal(capsys, "submit", *flags, "--data", "absent")
    assert command("submit", "--nodes", 2, *flags, "--wait") == 0
    submitted = json.loads(capsys.readouterr().out)
    assert "Rank 1 of 2" in (tmp_path / "evaluations/jobs/001/job.log").read_text()
    assert command(*flags) == 0
    here = json.loads(capsys.readouterr().out)
    assert submitted["metrics"] == pytest.approx(here["metrics"], rel=1e-4)
    assert not list(tmp_path.rglob("pwned"))


@long
def test_a_preempted_scoring_job_starts_over(slurm, trained, shapes, tmp_path):
    flags = "evaluate", copy_of(trained, tmp_path), "--data", shapes, "--metrics", "clipsim"
    flags += "--samples", 300, "--save-pictures", "pictures", "--partition", "polite"
    assert command("submit", *flags) == 0
    wait_until(lambda: list(tmp_path.glob(".pictures*/*.png")), every=0.2)
    preempt()
    wait_until((tmp_path / "evaluations/jobs/001/result.json").exists, every=1)
    assert (tmp_path / "evaluations/jobs/001/job.log").read_text().count("Rank 0 of 1") == 2
    assert len(list(tmp_path.glob("pictures/*.png"))) == 300


def test_what_slurm_refuses_is_said_in_a_line(slurm, tmp_path, shapes, capsys):
    flags = "submit", *QUICK, "--data", shapes
    assert "Did you mean 'main'" in refusal(capsys, *flags, "--partition", "mian")
    assert "Slurm refused the job" in refusal(capsys, *flags, "--mem", "900G")


def test_a_sweep_is_one_array_whose_live_runs_are_left_alone(slurm, tmp_path, shapes, capsys):
    out = tmp_path / 'it\'s "100%a" $(touch pwned)'
    flags = *QUICK, "--data", shapes, "--out", out, "--metrics", "clipsim", "--sbatch", "hold"
    assert command("sweep", "projection", "--seeds", 2, *flags) == 0
    assert capsys.readouterr().out.count("2 queued") == 2
    ids = [status_of(run.path).slurm_id for run in Sweep.open(out).all_runs()]
    assert sorted(ids) == shell("squeue", "--noheader", "--array", "--format=%i").split()
    assert len({name.partition("_")[0] for name in ids}) == 1
    assert "began with" in refusal(capsys, "sweep", "projection", *flags, "--optim.lr-g", 1)

    shell("scancel", ids[0])
    assert command("sweep", "projection", "--seeds", 2, *flags) == 0
    assert "0 finished, 3 live, 1 to run" in capsys.readouterr().err
    assert len(shell("squeue", "--noheader", "--array").splitlines()) == 4


@long
def test_the_ablation_finishes_as_an_array_after_an_interruption(slurm, tmp_path, shapes):
    out = tmp_path / 'it\'s "100%a" $(touch pwned)'
    flags = *QUICK, "--data", shapes, "--steps", 2, "--eval-samples", 4, "--metrics", "clipsim"
    sweep = "sweep", "ablation", "--seeds", 3, "--out", out, *flags, "--nodes", 1
    assert command(*sweep) == 0
    runs = [run.path for run in Sweep.open(out).all_runs()]

    def finished():
        return [run for run in runs if status_of(run).state == "finished"]

    wait_until(lambda: len(finished()) >= 2, seconds=600, every=2)
    wait_until(lambda: "scoring" in [status_of(run).state for run in runs], every=1)
    shell("scancel", status_of(runs[0]).slurm_id.partition("_")[0])
    wait_until(lambda: not shell("squeue", "--noheader"), every=1)
    early = finished()
    assert {status_of(run).state for run in runs} == {"finished", "cancelled"}

    assert command(*sweep) == 0
    wait_until(lambda: not shell("squeue", "--noheader"), seconds=3000, every=5)
    with (out / "table.csv").open() as file:  # The array's own last job wrote it.
        table = list(csv.DictReader(file))
    assert [(line["runs"], line["seeds"]) for line in table] == [("3 finished", "3")] * 8
    assert all(float(line["std"]) > 0 for line in table)
    assert all(every_line_once(run, 2) for run in runs)
    assert not any((run / "jobs/002").exists() for run in early)
    assert not list(tmp_path.rglob("pwned"))


@long
def test_a_task_near_its_time_limit_requeues_without_its_array(slurm, tmp_path, shapes):
    flags = *QUICK, "--data", shapes, *ENDLESS, "--out", tmp_path / "out", "--nodes", 1
    assert command("sweep", "projection", *flags, "--metrics", "clipsim") == 0
    calm, warned = (run.path for run in Sweep.open(tmp_path / "out").all_runs())
    wait_until(lambda: logged_steps(calm) and logged_steps(warned), every=0.5)
    # The last task has the array's own id, which names all of the tasks.
    shell("scancel", "--batch", "--signal=USR2", status_of(warned).slurm_id)
    wait_until(lambda: status_of(warned).restarts == 1, seconds=400, every=1)
    assert (status_of(calm).state, status_of(calm).restarts) == ("running", 0)
