"""The report's page: its curves, its pictures, and its use in a browser."""

import json
import math
import os
import re
import subprocess
import sys
import time

import numpy as np
import pytest
from browsing import DESKTOP, PHONE, chromium
from helpers import command, copy_of, wait_until
from hypothesis import given
from hypothesis import strategies as st
from made_runs import made_run, score
from PIL import Image
from selenium.webdriver import ActionChains, Keys

from cafegan.reports.charts import charts_of
from cafegan.reports.curves import Curve, read_curves
from cafegan.reports.entries import Entry
from cafegan.reports.frames import frames_of
from cafegan.reports.page import refresh
from cafegan.runs.checkpoints import checkpoint_name
from cafegan.runs.log import MetricsLog
from cafegan.runs.scores import record_evaluation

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


def write_log(run, rows):
    run.log.path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def evaluated(run, step, fid, samples=30_000):
    """As `evaluate` scored a checkpoint that has since been removed."""
    real = {"split": "test", "content": "b" * 64, "crop_size": 256}
    protocol = {"network": "inception", "samples": samples, "seed": 0, "real": real}
    result = {"metrics": {"fid-galip": fid}, "protocols": {"fid-galip": protocol}, "notes": []}
    record_evaluation(run, result | {"step": step, "content": "c" * 64, "samples": samples})


@given(st.lists(st.floats(), min_size=1, max_size=200), st.integers(2, 60), st.integers(1, 150))
def test_a_thinned_curve_has_only_logged_values_and_keeps_what_matters(values, most, every):
    logged = {every * number: value for number, value in enumerate(values, start=1)}
    kept = dict(Curve.of(logged).thinned(most).points())
    assert all(repr(value) == repr(logged[step]) for step, value in kept.items())
    assert list(kept) == sorted(kept) and len(kept) <= 1.1 * most + 9
    assert {min(logged), max(logged)} <= set(kept)
    finite = list(filter(math.isfinite, values))
    assert not finite or {min(finite), max(finite)} <= set(kept.values())
    assert set([step for step in logged if not math.isfinite(logged[step])][:1]) <= set(kept)


def test_a_damaged_line_costs_only_itself(tmp_path):
    log = MetricsLog(tmp_path / "metrics.jsonl")
    lines = b'{"step": 1, "y": 2, "z": "text"}', b"[1]", b"\xff", b'{"y": 9}', b'{"step": 2, "y'
    log.path.write_bytes(b"\n".join([*lines, b'{"step": 3, "y": -Infinity}']))
    assert {name: c.points() for name, c in read_curves(log).items()} == {
        "y": [(1, 2), (3, -math.inf)]
    }


def test_each_protocol_has_a_chart_and_scores_without_one_are_marked(tmp_path):
    runs = [made_run(tmp_path / str(seed), seed=seed) for seed in range(2)]
    write_log(runs[0], [{"step": 2, "fid-galip": 90.0}, {"step": 6, "fid-galip": 60.0}])
    evaluated(runs[0], 6, 60.0, samples=500)
    evaluated(runs[0], 6, 50.0)
    score(runs[0], "fid-galip", 40.0)
    score(runs[1], "fid-galip", 41.0)
    score(runs[1], "clipsim", 0.3)
    write_log(runs[1], [{"step": 2, "fid-galip": 91.0}])
    found = {
        chart.title: [(line.run, line.curve.points(), set(line.unsure)) for line in chart.lines]
        for chart in charts_of([Entry.read(run, run.path.name) for run in runs], 100)
    }
    assert found == {
        "fid-galip (500 samples)": [(0, [(2, 90), (6, 60)], {2})],
        "fid-galip (30,000 samples)": [(0, [(6, 50), (10, 40)], set()), (1, [(10, 41)], set())],
        "fid-galip (protocol not recorded)": [(1, [(2, 91)], {2})],
        "clipsim": [(1, [(10, 0.3)], set())],
    }


def test_a_long_run_has_a_small_page_that_is_quick_to_refresh(tmp_path):
    run = made_run(tmp_path / "run", 1.0, steps=50_000)
    give_history(run, lines=50_000, grids=1000)
    (run.sample_folder / f"{checkpoint_name(1001)}.png").write_text("cut short")
    steps = [frame.step for frame in frames_of(run, 10)]
    assert steps == list(range(1, 1001, 128))
    started = time.process_time()
    refresh(run)
    assert time.process_time() - started < 2
    assert run.report_file.stat().st_size < 4e6
    curves = {c.name: c.lines[0].curve for c in charts_of([Entry.read(run, "run")], 2500)}
    assert len(curves["fid-galip"]) == 50_000 // 997
    assert set(range(20, 50_001, 20)) <= set(curves["loss/d"].steps)


def test_many_runs_have_a_small_page(tmp_path):
    runs = [made_run(tmp_path / str(n), 1.0, seed=n % 3, batch_size=2 + n // 3) for n in range(24)]
    for run in runs:
        give_history(run, lines=400, grids=40, side=200)
    report(tmp_path, *runs)
    page = (tmp_path / "out.html").read_text()
    assert 16 <= page.count("<img") <= 32
    assert len(re.sub('src="[^"]*"', "", page)) < 1_000_000


def test_a_trained_run_gets_its_page_without_torch(trained, tmp_path):
    run = copy_of(trained, tmp_path)
    script = "import sys, pathlib; from cafegan.reports.page import RunFolder, refresh;"
    script += "refresh(RunFolder(pathlib.Path(sys.argv[1]))); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, run], check=True)
    page = (run / "report.html").read_text()
    assert re.findall(r'<img data-step="(\d+)"', page) == ["4", "6"]
    assert "loss/d by step" in page and "1 unscored" in page


LOSS, FID = "[data-name='loss/d']", "[data-name='fid-galip']"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A report of two seeds, whose loss/d is step / 1000 and twice that, and of a failed run."""
    folder = tmp_path_factory.mktemp("report")
    runs = [made_run(folder / f"seed{n}", 20.0 + n, steps=1000, seed=n) for n in range(2)]
    for seed, run in enumerate(runs):
        give_history(run, lines=0, grids=3, side=400)
        evaluated(run, 400, 55.25 + seed)
        rows = [
            {"step": s, "loss/d": (seed + 1) * s / 1000, "loss/g": 1e6 if s == 500 else s / 1000}
            for s in range(10, 1001, 10)
        ]
        write_log(run, rows)
    failed = made_run(folder / HOSTILE, state="failed", data=HOSTILE, content="c")
    failed.set_state("failed", cause=f"{HOSTILE}. Start anew.")
    losses = {1200: 50.0, 1400: math.nan, 1600: 90.0, 1800: math.nan, 2000: math.nan}
    write_log(failed, [{"step": s, "loss/d": loss, HOSTILE: 1} for s, loss in losses.items()])
    report(folder, *runs, failed)
    return folder


@pytest.fixture(scope="module")
def browser(folder):
    with chromium(folder / "downloads") as browser:
        yield browser


@pytest.fixture
def page(browser, folder, request):
    browser.visit(folder / "out.html", getattr(request, "param", DESKTOP))
    yield browser
    browser.assert_quiet()


def read(page, chart):
    """The two seeds' names, steps and values."""
    return " ".join(page.texts(f"{chart} .readout td")[:6])


def ticks(page, axis, chart=LOSS):
    return page.texts(f"{chart} text.{axis}")


def above(page, chart, tick):
    """A spot in the chart, found as a reader finds it: by the label of its step."""
    y = page.middle(f"{chart} .plot")["y"]
    number = ticks(page, "y", chart) + ticks(page, "x", chart)
    place = len(number) - number[::-1].index(tick)
    return {"x": page.middle(f"{chart} .drawing text:nth-of-type({place})")["x"], "y": y}


@pytest.mark.parametrize("page", [DESKTOP, PHONE], indirect=True)
def test_a_loss_and_an_fid_are_read_at_a_chosen_step(page):
    def point(chart, tick):
        spot = above(page, chart, tick)
        if page.is_phone:
            page.finger("touchStart", spot | {"x": spot["x"] + 60})
            page.finger("touchMove", spot)
            page.finger("touchEnd")
        else:
            page.mouse("mouseMoved", spot)

    page.click(".legend .row[value='1']")
    point(LOSS, "600")
    assert read(page, LOSS) == "seed0 step 600 0.6 seed1 step 600 1.2"
    point(FID, "400")
    assert read(page, FID) == "seed0 step 400 55.25 seed1 step 400 56.25"

    page.one("#step").send_keys(Keys.BACKSPACE * 3, "873")
    assert read(page, LOSS) == "seed0 step 870 0.87 seed1 step 870 1.74"
    assert read(page, FID) == "seed0 step 1,000 20.00 seed1 step 1,000 21.00"
    page.one(f"{LOSS} .plot").send_keys(Keys.HOME, Keys.RIGHT, Keys.RIGHT, Keys.LEFT)
    assert read(page, LOSS) == "seed0 step 20 0.02 seed1 step 20 0.04"
    width = page.execute_script("return document.documentElement.scrollWidth")
    assert width <= (PHONE if page.is_phone else DESKTOP)[0]


def test_axes_follow_the_runs_shown_the_zoom_and_the_scale(page):
    assert (ticks(page, "x")[-1], ticks(page, "y")[-1]) == ("2k", "100")
    page.click(".legend .row[value='1']")
    assert (ticks(page, "x")[-1], ticks(page, "y")[-1]) == ("1k", "2")
    page.click(f"{LOSS} .log")
    assert ticks(page, "y") == ["0.01", "0.1", "1", "10"]
    page.click(f"{LOSS} .log")

    start, end = above(page, LOSS, "200"), above(page, LOSS, "400")
    page.mouse("mousePressed", start, button="left", clickCount=1)
    page.mouse("mouseMoved", end, button="left", buttons=1)
    page.mouse("mouseReleased", end, button="left", clickCount=1)
    assert ticks(page, "y") == ["0.2", "0.4", "0.6", "0.8"]
    assert ticks(page, "x", FID) == ["200", "250", "300", "350", "400"]
    page.click("#zoom-in")
    assert ticks(page, "x") == ["360", "380", "400", "420", "440"]
    page.click("#zoom-reset")

    spiked = "[data-name='loss/g']"
    assert ticks(page, "y", spiked)[-1] == "1"
    page.click(f"{spiked} .spikes")
    assert ticks(page, "y", spiked)[-1] == "1M"
    page.click("#smooth")
    page.one("#step").send_keys(Keys.BACKSPACE * 3, "500")
    assert page.box(f"{spiked} .line")["height"] < 5
    assert read(page, spiked) == "seed0 step 500 1000000 seed1 step 500 1000000"


def test_seeds_nans_and_failures_show_and_text_stays_text(page, folder):
    script = """return [...document.querySelectorAll(arguments[0])]
        .map((line) => getComputedStyle(line)).map((s) => [s.stroke, s.strokeDasharray])"""
    colours, dashes = zip(*page.execute_script(script, f"{LOSS} .line"), strict=True)
    assert len(set(colours)) == 3 and dashes[0] != dashes[1]
    assert page.texts(f"{LOSS} .remarks li") == [
        f"\u00d7 {HOSTILE} is NaN at step 1,400, and recovers.",
        f"\u00d7 {HOSTILE} is NaN from step 1,800 on.",
        f"\u00d7 {HOSTILE} failed after step 2,000: {HOSTILE}.",
    ]
    assert page.texts(f"{LOSS} .readout td")[-3:] == [HOSTILE, "step 2,000", "NaN"]
    assert len(page.texts(f"{LOSS} path.fault")) == 1
    assert page.title == "3 runs" and page.texts("#more figcaption b") == [HOSTILE]
    assert HOSTILE in page.texts("#runs td")

    page.one("details:has(a[download]) summary").click()
    page.click("a[download='table.csv']")
    saved, written = folder / "downloads/table.csv", (folder / "out.csv").read_text()
    wait_until(lambda: saved.exists() and saved.read_text() == written, seconds=20)


@pytest.mark.parametrize("page", [(1000, 700), PHONE], indirect=True)
def test_the_chosen_grid_enlarges_and_escape_closes_it(page):
    page.one("#time").send_keys(Keys.LEFT)
    small, large = ".films img:not([hidden])", "dialog[open] img[data-step='2']"
    page.click(small)
    wait_until(lambda: page.texts(large), seconds=20)
    assert page.box(large)["width"] > 1.49 * page.box(small)["width"]
    ActionChains(page).send_keys(Keys.ESCAPE).perform()
    assert not page.texts(large)
