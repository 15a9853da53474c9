"""The report's page: its curves, its pictures, and its use in a browser."""

import json
import os
import re
import subprocess
import sys
import time

import numpy as np
import pytest
from browsing import chromium
from helpers import command, copy_of, wait_until
from hypothesis import given
from hypothesis import strategies as st
from made_runs import made_run
from PIL import Image
from selenium.webdriver import Keys

from cafegan.reports.charts import Axis, Chart, Line
from cafegan.reports.curves import read_curves
from cafegan.reports.frames import frames_of
from cafegan.reports.page import refresh
from cafegan.runs.checkpoints import checkpoint_name
from cafegan.runs.log import MetricsLog

TERMS = ["loss/d", "loss/g", "hinge/real", "hinge/fake", "hinge/mismatched", "loss/penalty"]
TERMS += ["similarity", "samples_per_second", "time/data", "time/step", "time/checkpoint"]
HOSTILE = "=1+1 <script>document.title='ran'<!-- <img src=x> | *a* & 50%_$x$"


def give_history(run, lines, grids, side=1368):
    chance = np.random.default_rng(lines)
    with run.log.path.open("w") as file:
        for step, values in enumerate(chance.random((lines, len(TERMS))).tolist(), start=1):
            scored = {"fid-galip": 1e4 / step} if step % 997 == 0 else {}
            file.write(
                json.dumps({"step": step, **dict(zip(TERMS, values, strict=True)), **scored})
            )
            file.write("\n")
    run.sample_folder.mkdir()
    first = run.sample_folder / f"{checkpoint_name(1)}.png"
    blotches = Image.fromarray(chance.integers(256, size=(48, 64, 3), dtype=np.uint8))
    blotches.resize((side, side * 3 // 4)).save(first, compress_level=1)
    for step in range(2, grids + 1):
        os.link(first, run.sample_folder / f"{checkpoint_name(step)}.png")


def report(folder, *runs):
    outs = [word for end in ("html", "csv") for word in ("--out", folder / f"out.{end}")]
    assert command("report", *(run.path for run in runs), *outs) == 0


@given(st.integers(0, 400), st.integers(1, 60), st.booleans())
def test_a_thinned_curve_lies_on_the_log(tmp_path_factory, lines, points, cut_short):
    log = MetricsLog(tmp_path_factory.getbasetemp() / "thinned.jsonl")
    rows = [{"step": s, "y": 3 * s} | ({"rare": -s} if s % 37 == 1 else {}) for s in range(lines)]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    log.path.write_text(text + '{"step": 999, "y' * cut_short)
    curves = read_curves(log, points, ["rare"])
    steps = [step for step, _ in curves.get("y", [])]
    assert steps == sorted(set(steps)) and min(lines, points) / 2 <= len(steps) <= points + 1
    assert all(value == pytest.approx(3 * step) for step, value in curves.get("y", []))
    assert cut_short or not lines or steps[-1] == lines - 1
    rare = [(s, -s) for s in range(1, lines, 37)]
    if len(rare) <= points:
        assert curves.get("rare", []) == rare
    assert curves.get("rare", [])[-1:] == rare[-1:]


@given(*[st.floats(-1e30, 1e30)] * 2)
def test_an_axis_covers_its_values_with_a_few_ticks(a, b):
    axis = Axis.over(min(a, b), max(a, b))
    assert 2 <= len(axis.ticks) <= 8
    assert all(-1e-6 <= axis.share(value) <= 1 + 1e-6 for value in (a, b))


def test_one_spike_does_not_flatten_a_chart_and_is_owned_up_to():
    curve = [(step, 1e6 if step == 50 else step / 100) for step in range(100)]
    chart = Chart.of("loss", [Line(0, "run", curve)])
    assert chart.y.high == 1 and "1e+06" in chart.remarks[0]


def test_a_long_run_has_a_small_page_that_is_quick_to_refresh(tmp_path):
    run = made_run(tmp_path / "run", 1.0, steps=50_000)
    give_history(run, lines=50_000, grids=1000)
    (run.sample_folder / f"{checkpoint_name(1001)}.png").write_text("cut short")
    steps = [frame.step for frame in frames_of(run, 10)]
    assert steps == list(range(1, 1001, 128))
    started = time.process_time()
    refresh(run)
    assert time.process_time() - started < 1
    assert run.report_file.stat().st_size < 4e6
    assert len(read_curves(run.log, 240, ["fid-galip"])["fid-galip"]) == 50_000 // 997


def test_many_runs_have_a_small_page(tmp_path):
    runs = [made_run(tmp_path / str(n), 1.0, seed=n % 3, batch_size=2 + n // 3) for n in range(24)]
    for run in runs:
        give_history(run, lines=400, grids=40, side=200)
    report(tmp_path, *runs)
    page = (tmp_path / "out.html").read_text()
    assert 16 <= page.count("<img") <= 32
    assert len(re.sub('src="[^"]*"', "", page)) < 500_000


def test_a_trained_run_gets_its_page_without_torch(trained, tmp_path):
    run = copy_of(trained, tmp_path)
    script = "import sys, pathlib; from cafegan.reports.page import RunFolder, refresh;"
    script += "refresh(RunFolder(pathlib.Path(sys.argv[1]))); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, run], check=True)
    page = (run / "report.html").read_text()
    assert re.findall(r'<img data-step="(\d+)"', page) == ["4", "6"]
    assert "loss/d by step" in page and "1 unscored" in page


def test_the_page_works_in_a_browser(tmp_path):
    runs = made_run(tmp_path / HOSTILE, 1.0, data=HOSTILE), made_run(tmp_path / "b", content="c")
    for run in runs:
        give_history(run, lines=1000, grids=3, side=200)
    report(tmp_path, *runs)
    with chromium(tmp_path / "downloads") as browser:
        browser.get((tmp_path / "out.html").as_uri())
        assert browser.title == "2 runs"
        assert browser.texts("#runs td")[:2] == [HOSTILE, f"data={HOSTILE}"]

        picture = ".films [data-row='1'] img:not([hidden])"
        assert browser.one(picture).get_attribute("data-step") == "3"
        browser.one("#time").send_keys(Keys.LEFT)
        assert browser.one(picture).get_attribute("data-step") == "2"
        assert browser.one(picture).get_property("naturalWidth") == 200

        curve = browser.one(".charts [data-row='1']")
        assert curve.is_displayed()
        browser.one(".legend input[value='1']").click()
        assert not curve.is_displayed()

        browser.one("summary").click()
        browser.one("a[download='table.csv']").click()
        saved, written = tmp_path / "downloads/table.csv", (tmp_path / "out.csv").read_text()
        wait_until(lambda: saved.exists() and saved.read_text() == written, seconds=20)
        browser.assert_quiet()
