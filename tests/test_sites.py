"""The habits of other people's clusters, on a real Slurm."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from helpers import CAFEGAN, QUICK, ROOT, command, every_line_once, refusal, wait_until, words
from huggingface_hub.constants import HF_HUB_CACHE
from slurm_jobs import ENDLESS, Job, on_slurm, preempt, shell

from cafegan.cluster.slurm import job_details
from cafegan.cluster.status import status_of

pytestmark = on_slurm
slow = pytest.mark.slow
HELD = "--sbatch", "hold"
ON_GPUS = "--partition", "gpu", "--device", "cuda"
# In place of a rank, this writes down what the rank would have been given, and ends the job.
SPY = "--wrap", """sh -c 'env >"seen-$SLURM_PROCID"; echo "$1" >python; sleep 1; exit 2' sh"""


def seen_by_the_ranks(folder):
    wait_until(lambda: status_of(folder / "run").state == "failed", every=0.2)
    lines = [path.read_text().splitlines() for path in sorted(folder.glob("seen-*"))]
    return [dict(line.partition("=")[::2] for line in own) for own in lines]


def dry_run(capsys, *flags):
    capsys.readouterr()
    assert command("submit", "--dry-run", "--data", "birds", *flags) == 0
    script, said = capsys.readouterr()
    return dict(re.findall(r"#SBATCH --([a-z-]+)=?(.*)", script)), script, said


def test_a_default_partition_without_gpus_takes_only_a_run_that_asks_for_cpus(slurm, capsys):
    for size in ("paper", "small"):
        message = refusal(capsys, "submit", "--nodes", 2, "--data", "birds", "--size", size)
        assert "The partition main has no GPUs" in message
        assert "Give --partition gpu." in message
    for asked in (("--device", "cpu"), ("--gpus-per-node", 0), ("--size", "tiny")):
        assert "gpus-per-node" not in dry_run(capsys, *asked)[0]
    options, _, said = dry_run(capsys, "--nodes", 2, "--partition", "gpu")
    assert options["gpus-per-node"] == options["ntasks-per-node"] == "2"
    assert "Each of 4 rank(s) gets 16 of the batch's 64 samples." in said


@pytest.mark.parametrize(
    ("flags", "tasks", "gpus"),
    [
        (("--sbatch", "gres=gpu:a100"), 1, "gpu:a100"),
        (("--gpus-per-node", "a100:2"), 2, "gpu:a100:2"),
        (("--sbatch", "gpus-per-task=1", "--tasks-per-node", 2), 2, "gpu:1"),
    ],
)
def test_slurm_takes_each_way_to_ask_for_gpus(slurm, tmp_path, shapes, flags, tasks, gpus):
    job = Job(tmp_path / "run", shapes, *HELD, *ON_GPUS, "--nodes", 1, *flags)
    details = job_details(job.id)
    assert details["NumTasks"] == str(tasks)
    assert details.get("TresPerNode", details.get("TresPerTask")).endswith(gpus)


def test_gpus_are_never_dropped_or_left_idle(slurm, capsys, monkeypatch):
    submit = "submit", "--dry-run", "--data", "birds", "--partition", "gpu", "--gpus-per-node", 2
    assert "lie idle" in refusal(capsys, *submit, "--device", "cpu")
    assert "which asks for 1" in refusal(capsys, *submit, "--sbatch", "gres=gpu:a100:1")
    monkeypatch.setenv("SBATCH_GRES", "gpu:a100:1")
    options = dry_run(capsys, "--partition", "gpu")[0]
    assert (options["gres"], options["ntasks-per-node"]) == ("gpu:a100:1", "1")
    assert "gres" not in dry_run(capsys, *submit[4:])[0]


def test_memory_is_asked_for_only_where_the_default_is_too_low(slurm, tmp_path, shapes, capsys):
    job = Job(tmp_path / "run", shapes, *HELD, "--partition", "lean")
    assert job_details(job.id)["MinMemoryNode"] == "12G"
    assert "mem" not in dry_run(capsys, "--device", "cpu")[0]
    own = "--device", "cpu", "--partition", "lean", "--sbatch", "mem-per-cpu=1G"
    assert "mem" not in dry_run(capsys, *own)[0]


def test_a_job_that_is_killed_for_its_memory_names_the_flag_at_once(slurm, tmp_path, shapes):
    job = Job(tmp_path / "run", shapes, *ENDLESS, "--nodes", 1, "--mem", "200M")
    job.wait_for("failed")
    assert "--mem" in status_of(job.run).cause
    assert status_of(job.run).restarts == 0


@pytest.mark.slow
def test_a_job_that_is_submitted_from_inside_a_job_inherits_none_of_it(slurm, tmp_path, shapes):
    flags = *QUICK, "--data", shapes, "--run", tmp_path / "run", "--nodes", 2, "--mem", "4G", *SPY
    outer = "--partition=gpu", "--ntasks=1", "--gpus-per-task=1", "--mem-per-cpu=3G"
    outer += "--cpu-bind=mask_cpu:0x1", "env", "MASTER_ADDR=127.0.0.9"
    shell("srun", *outer, *CAFEGAN, "submit", *flags)
    ranks = seen_by_the_ranks(tmp_path)
    assert [rank["SLURMD_NODENAME"] for rank in ranks] == ["node1", "node2"]
    stale = {"SLURM_MEM_PER_CPU", "SLURM_GPUS_PER_TASK", "MASTER_ADDR", "CUDA_VISIBLE_DEVICES"}
    assert not (stale | {"SLURM_CPU_BIND"}) & ranks[0].keys()


def test_slurms_variables_are_defaults_and_hide_no_job(slurm, tmp_path, shapes, monkeypatch):
    shell_has = {"SBATCH_PARTITION": "polite", "SBATCH_TIMELIMIT": "7", "SBATCH_OUTPUT": "other"}
    shell_has |= {"SBATCH_NO_REQUEUE": "1", "SBATCH_WCKEY": "lab"}
    shell_has |= {"SQUEUE_PARTITION": "gpu", "SINFO_PARTITION": "gpu"}
    for name, value in shell_has.items():
        monkeypatch.setenv(name, value)
    job = Job(tmp_path / "run", shapes, *HELD, "--time", 90)
    assert status_of(job.run).state == "queued"
    details = job_details(job.id)
    wanted = {"Partition": "polite", "TimeLimit": "01:30:00", "Requeue": "1"}
    assert details.items() >= (wanted | {"StdOut": status_of(job.run).log}).items()


def test_a_cluster_files_variables_and_python_reach_the_ranks(slurm, tmp_path, shapes, monkeypatch):
    (activated := tmp_path / "conda/python").parent.mkdir()
    activated.write_text(f'#!/bin/bash\necho "$@" >>used\nexec {sys.executable} "$@"\n')
    activated.chmod(0o755)
    (tmp_path / "lab.yaml").write_text(
        "env:\n  CAFEGAN_CACHE: $SCRATCH/cafegan\n  OWN: ~/${SLURM_JOB_ID}$$\n"
        "srun:\n  job-name: inner\n"
        "setup: |\n  if true; then\n    false; PATH=$SCRATCH/conda:$PATH\n  fi\n"
    )
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    job = Job(tmp_path / "run", shapes, "--cluster", "lab.yaml", "--nodes", 1, *SPY)
    assert list(tmp_path.glob("cafegan/*")), "submit's own checks use the job's cache"
    (rank,) = seen_by_the_ranks(tmp_path)
    assert rank["CAFEGAN_CACHE"] == str(tmp_path / "cafegan")
    assert rank["OWN"] == f"{Path.home()}/{job.id}$"
    assert "-m cafegan supervise" in (tmp_path / "used").read_text()
    assert not list(tmp_path.rglob("$*"))


def test_a_failed_setup_line_ends_the_job_and_is_named(slurm, tmp_path, shapes):
    lines = "--setup", "conda-absent activate gan && true", "--setup", "touch went-on"
    job = Job(tmp_path / "run", shapes, *lines)
    job.wait_for("failed")
    assert "`conda-absent activate gan && true` failed" in status_of(job.run).cause
    assert not (tmp_path / "went-on").exists()


@pytest.mark.parametrize("event", ["time limit", "preemption"])
@slow
def test_where_requeueing_is_forbidden_a_successor_goes_on(slurm, tmp_path, shapes, event):
    job = Job(tmp_path / "run", shapes, *ENDLESS, *HELD, "--nodes", 1)
    script = Path(status_of(job.run).log).with_name("job.sh")
    script.write_text(script.read_text().replace("#SBATCH --hold\n", ""))
    shell("scontrol", "update", f"JobId={(first := job.id)}", "Requeue=0")
    shell("scontrol", "release", first)
    job.reach(3)
    preempt() if event == "preemption" else shell("scancel", "--batch", "--signal=USR2", first)
    job.cancel_once_it_trains_again()
    assert job.id != first
    job.assert_no_step_was_repeated()


def test_a_dry_run_shows_the_srun_line(slurm, capsys):
    flags = "--srun", "container-image=gan.sqsh", "--wrap", "numactl -l", "--python", "/opt/python"
    script = dry_run(capsys, "--partition", "gpu", *flags)[1]
    assert re.search(r"# .* srun .*--container-image=gan.sqsh .*numactl -l /opt/python", script)


def in_apptainer(folder):
    """A container that borrows this machine's programs, and has no Slurm."""
    if not shutil.which("apptainer"):
        pytest.skip("needs Apptainer: micromamba install -c conda-forge apptainer")
    for name in ("usr", "etc", "tmp", "proc", "sys", "dev"):
        (folder / name).mkdir(parents=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        (folder / name).symlink_to(f"usr/{name}")
    binds = ["/usr", "/etc", sys.prefix, sys.base_prefix, str(ROOT), HF_HUB_CACHE]
    binds += [f"/dev/null:/usr/bin/{program}" for program in ("srun", "scontrol")]
    options = words(
        "--silent", "exec", "--no-privs", "--bind", ",".join(dict.fromkeys(binds)), folder
    )
    inside = 'test -n "$APPTAINER_NAME" && test ! -x /usr/bin/srun && exec "$@"'
    return [shutil.which("apptainer"), *options, "sh", "-c", inside, "sh"]


@slow
@pytest.mark.parametrize("wrapper", ["apptainer", pytest.param("shell", marks=pytest.mark.long)])
def test_wrapped_ranks_train_and_save_when_cancelled(slurm, tmp_path, shapes, wrapper):
    waits = ["sh", "-c", '"$@"; exit $?', "sh"]
    wrap = in_apptainer(tmp_path / "image") if wrapper == "apptainer" else waits
    job = Job(tmp_path / "run", shapes, *ENDLESS, "--wrap", shlex.join(wrap))
    wait_until(lambda: "Training cafegan" in job.log or "rror" in job.log, every=0.2)
    assert "2 x cpu" in job.log
    job.reach(3)
    shell("scancel", job.id)
    job.wait_for("cancelled")
    assert every_line_once(job.run, int(re.findall(r"saved at step (\d+)", job.log)[0]))


@pytest.mark.slow
def test_doctor_checks_each_node_and_times_the_run(slurm, tmp_path, shapes, capsys):
    flags = *QUICK, "--data", shapes, "--run", tmp_path / "run", "--steps", 10**6
    assert command("submit", "--nodes", 2, *flags, "doctor", "--seconds", 0, "--wait") == 0
    said = capsys.readouterr().out
    for check in ("device", "weights", "data", "network", "steps", "checkpoints"):
        assert f"ok  {check} (node1, node2)" in said
    result = json.loads((tmp_path / "checkups/jobs/001/result.json").read_text())
    assert result["hours"] == pytest.approx(4e6 / result["samples_per_second"] / 3600)
    assert result["all_reduce_gigabytes_per_second"] > 0
    assert f"{result['hours']:,.1f} hours" in said.splitlines()[-1]
    assert [path.name for path in tmp_path.iterdir()] == ["checkups"]
