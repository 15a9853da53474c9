"""`submit` and `status`, as far as they go without Slurm."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from helpers import (
    CAFEGAN,
    ON_REAL_CLIP,
    QUICK,
    ROOT,
    command,
    every_line_once,
    final_bytes,
    logged_steps,
    refusal,
    wait_until,
    words,
)
from hypothesis import given
from hypothesis import strategies as st

from cafegan.cluster import slurm
from cafegan.cluster.environment import replaced
from cafegan.cluster.record import JobRecord
from cafegan.cluster.request import Request
from cafegan.cluster.script import shell_lines
from cafegan.cluster.status import status_of
from cafegan.cluster.task import keep_own_compile_cache
from cafegan.runs.folder import RunFolder


@pytest.fixture(autouse=True)
def no_slurm(monkeypatch, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "bash").symlink_to("/bin/bash")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--nodes", 2], "--local"),
        (["--nodes", 3], "does not divide among 3"),
        (["--time", "0:01:30"], "no time to train"),
        (["--time", "soon"], "--time cannot be"),
        (["--gpus-per-node", 2, "--tasks-per-node", 1], "each rank needs one GPU"),
        (["--sbatch", "output=x"], "is set by `submit`"),
        (["--job-name", "a\n#SBATCH --x"], "line breaks"),
        (["--sbatch", "gpus-per-task=2"], "must be 1"),
        (["--wrap", "a 'b"], "--wrap cannot be"),
        (["--setup", "if true", "--dry-run"], "not whole, valid shell"),
        (["--env", "A B=1"], "--env cannot be"),
        (["--seed", 3, "evaluate", "model"], "--seed stands before `evaluate`"),
        (["--local", "--data", "absent"], "does not exist"),
        (["--local", "--model.clip.image-size", 70], "multiple of 32"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_it_starts(capsys, tmp_path, flags, cause):
    assert cause in refusal(capsys, "submit", *flags)
    assert not list(tmp_path.rglob("job.json"))


def test_flags_add_to_a_labs_file_and_a_dry_run_writes_nothing(capsys, tmp_path):
    flags = "--nodes", 2, "--gpus-per-node", 4, "--account", "mine", "--sbatch", "nice=5"
    assert command("submit", "--dry-run", "--cluster", ROOT / "slurm/cluster.yaml", *flags) == 0
    lines = capsys.readouterr().out.splitlines()
    options = {line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")}
    assert options >= {"nodes=2", "gpus-per-node=4", "ntasks-per-node=4", "account=mine", "nice=5"}
    assert options >= {"partition=gpu", "time=1440", "exclusive", "mail-type=FAIL", "requeue"}
    assert lines.index("module load cuda") < lines.index("export NCCL_SOCKET_IFNAME=ib0")
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]


def test_a_dry_run_without_slurm_keeps_its_gpus_and_says_how_they_share_the_batch(capsys):
    def said(*flags):
        assert command("submit", "--dry-run", "--nodes", 2, "--data", "birds", *flags) == 0
        return "".join(capsys.readouterr())

    assert "--gpus-per-node=1" in said() and "guesses 1 GPU" in said()
    assert "would not help" not in said("--gpus-per-node", 4)
    assert "gets 4 of the batch's 64 samples. More GPUs would not" in said("--gpus-per-node", 8)
    assert "wait for one another" in said("--gpus-per-node", 16)


def test_a_variable_that_a_cluster_file_misspells_is_named(tmp_path, capsys):
    (tmp_path / "lab.yaml").write_text("env:\n  HF_HOME: $SCRACTH/hub\n")
    assert "$SCRACTH, which is not set" in refusal(capsys, "submit", "--cluster", "lab.yaml")


@pytest.mark.slow
def test_the_checks_look_for_weights_where_the_job_will(tmp_path, shapes):
    (tmp_path / "lab.yaml").write_text("env:\n  HF_HUB_CACHE: $PWD/empty\n")
    call = words(*CAFEGAN, "submit", "--local", "--cluster", "lab.yaml", *ON_REAL_CLIP)
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "PWD": str(tmp_path)}
    result = subprocess.run([*call, "--data", shapes], env=offline, capture_output=True, text=True)
    assert (result.returncode, "Could not download the weights" in result.stderr) == (2, True)
    assert not list(tmp_path.rglob("job.json"))


def test_each_rank_has_a_compile_cache_of_its_own(tmp_path):
    def caches(rank):
        with replaced({"RANK": rank, "TRITON_CACHE_DIR": "/shared/triton"}):
            keep_own_compile_cache(tmp_path)
            return {os.environ["TORCHINDUCTOR_CACHE_DIR"], os.environ["TRITON_CACHE_DIR"]}

    assert len(caches("0") | caches("1")) == 4
    assert caches("1") == caches("1")


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")) | st.just("'\"$(id)`id` %j"))
def test_any_text_reaches_the_job_as_itself(text):
    echo = "import os, sys; os.write(1, os.fsencode(os.environ['VALUE'] + sys.argv[1]))"
    request = Request.gather(None, {"env": {"VALUE": text}})
    lines = shell_lines(request, ["-S", "-c", echo, text], ROOT)
    output = subprocess.run(["/bin/bash", "-c", "\n".join(lines)], capture_output=True).stdout
    assert output.decode() == text * 2


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90", 90), ("5:30", 6), ("2:00:00", 120), ("1-2", 1560), ("1-0:5", 1445), ("1-0:0:1", 1441)],
)
def test_times_are_read_as_sbatch_reads_them(text, minutes):
    assert slurm.minutes(text) == minutes


def test_gpus_are_counted_in_slurms_spellings():
    spellings = ["(null)", "gpu:8", "gpu:a100:4(S:0-1),nvme:1", "gpu:v100:2,gpu:p100:1"]
    spellings += ["gpu", "gpu:a100", "gpu:h100:4(S:0,1)", "gpumem:9"]
    assert list(map(slurm.count_gpus, spellings)) == [0, 8, 4, 3, 1, 1, 4, 0]


def test_status_and_a_dry_run_import_no_torch(trained):
    for arguments in (["status", trained], ["submit", "--nodes", "2", "--dry-run"]):
        call = [sys.executable, "-X", "importtime", "-m", "cafegan", *arguments]
        result = subprocess.run(call, capture_output=True, text=True, check=True)
        assert result.stdout
        assert " torch" not in result.stderr


def test_status_describes_a_run(trained, capsys):
    assert command("status", trained, "--json") == 0
    (status,) = json.loads(capsys.readouterr().out)["runs"]
    assert (status["state"], status["step"], status["total_steps"]) == ("finished", 6, 6)
    assert "is not a run" in refusal(capsys, "status", trained.parent)


def ranks_of(run):
    return psutil.Process(JobRecord(RunFolder(run)).read()["pid"]).children()


@pytest.mark.slow
def test_a_local_job_restarts_a_killed_rank_and_stops_on_request(tmp_path, shapes, capsys):
    run = tmp_path / "run"
    flags = *QUICK, "--data", shapes, "--run", run, "--steps", 10**6, "--checkpoint-every", 5
    assert command("submit", "--local", "--nodes", 2, *flags) == 0
    supervisor = JobRecord(RunFolder(run)).read()["pid"]
    try:
        assert "A live job" in refusal(capsys, "submit", "--local", *flags)
        assert "A live job" in refusal(capsys, "train", *flags)
        wait_until(lambda: RunFolder(run).checkpoints())
        ranks_of(run)[1].kill()
        step = logged_steps(run)[-1]
        wait_until(lambda: status_of(run).restarts == 1 and logged_steps(run)[-1] > step + 5)
        assert status_of(run).state == "running"
    finally:
        os.kill(supervisor, signal.SIGTERM)
    wait_until(lambda: status_of(run).state == "stopped")
    assert every_line_once(run, final_bytes(run)[0])


@pytest.mark.slow
def test_a_job_that_asked_for_gpus_and_finds_none_stops(tmp_path, shapes, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    flags = *QUICK, "--device", "auto", "--data", shapes, "--run", tmp_path / "run"
    message = refusal(capsys, "submit", "--local", "--gpus-per-node", 1, "--wait", *flags, status=1)
    assert "'cuda' was asked for" in message
    status = status_of(tmp_path / "run")
    assert (status.state, status.restarts, status.cause) == ("failed", 0, message)
    assert status.log.endswith("job.log")


@pytest.mark.long
def test_restarts_without_progress_are_capped_and_a_lone_frozen_rank_is_noticed(tmp_path, shapes):
    run = tmp_path / "run"
    flags = *QUICK, "--data", shapes, "--run", run, "--steps", 10**6, "--hang-seconds", 5
    assert command("submit", "--local", "--max-restarts", 1, *flags) == 0
    (first,) = wait_until(lambda: ranks_of(run))
    first.kill()
    (second,) = wait_until(lambda: set(ranks_of(run)) - {first})
    second.suspend()
    wait_until(lambda: status_of(run).state == "failed")
    assert "Gave up after 1 restart(s) without progress. The ranks hung" in status_of(run).cause
    assert not second.is_running()
