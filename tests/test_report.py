"""`report`, mostly on run folders that are written without training."""

import csv
import io
import json
import math
import os
import re
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import CAFEGAN, command, refusal
from hypothesis import given
from hypothesis import strategies as st
from made_runs import made_run, score
from markdown_it import MarkdownIt

from cafegan.config.resolve import resolve
from cafegan.reports.names import plain
from cafegan.reports.sheets import Cell, Sheet

HOSTILE = "=1+1 <script>document.title='ran'<!-- <img src=x> | *a* & 50%_$x$"


@pytest.fixture
def report(tmp_path, capsys):
    """Gives the printed table's rows by their labels, and its notes."""

    def write(*runs):
        outs = [word for end in ("html", "csv") for word in ("--out", tmp_path / f"out.{end}")]
        assert command("report", *(run.path for run in runs), *outs) == 0
        table, _, notes = capsys.readouterr().out.partition("\n\n")
        lines = [re.split(r"\s{2,}", line) for line in table.splitlines()]
        return {line[0]: line[1:] for line in lines}, notes

    return write


def test_seeds_form_a_row_with_their_mean_and_deviation(tmp_path, report):
    values = {"cafegan": [10.0, 12.5, 17.0], "galip": [20.0, 21.0]}
    runs = [
        made_run(tmp_path / f"{recipe}{seed}", fid, recipe=recipe, seed=seed, workers=seed)
        for recipe, fids in values.items()
        for seed, fid in enumerate(fids)
    ]
    assert report(*runs, runs[0])[0] == {
        "model": ["runs", "fid-galip ↓"],
        "cafegan": ["3 finished", "13.17 ± 3.55"],
        "galip": ["2 finished", "20.50 ± 0.71"],
    }
    for line in csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text())):
        assert float(line["mean"]) == pytest.approx(np.mean(values[line["model"]]))
        assert float(line["std"]) == pytest.approx(np.std(values[line["model"]], ddof=1))
        assert json.loads(line["protocol"])["samples"] == 30_000
    page = (tmp_path / "out.html").read_text()
    assert "<b>13.17 ± 3.55</b>" in page and "<b>20.50" not in page


def test_rows_are_named_by_what_differs_beyond_their_recipes(tmp_path, report):
    faster = made_run(tmp_path / "b", recipe="galip", **{"optim.lr_g": 3e-4})
    rows, _ = report(made_run(tmp_path / "a"), faster)
    assert list(rows)[1:] == ["cafegan, optim.lr-g=0.0001", "galip, optim.lr-g=0.0003"]


def test_data_counts_by_its_content_and_not_its_place(tmp_path, report):
    moved = made_run(tmp_path / "b", seed=1, data="elsewhere")
    changed = made_run(tmp_path / "c", seed=2, content="c" * 64)
    rows, _ = report(made_run(tmp_path / "a"), moved, changed)
    assert (rows["data=birds"], rows["data=birds (2)"]) == (["2 unscored"], ["1 unscored"])


def test_scores_of_different_protocols_are_kept_apart(tmp_path, report):
    runs = [made_run(tmp_path / str(seed), 10.0 + seed, seed=seed) for seed in range(3)]
    score(runs[2], "fid-galip", 90.0, samples=500)
    rows, notes = report(*runs)
    assert rows["model"] == ["runs", "fid-galip (30,000 samples) ↓", "fid-galip (500 samples) ↓"]
    assert rows["cafegan"] == ["3 finished", "11.00 ± 1.00", "90.00 (n=1)"]
    assert len(notes.splitlines()) == 1


def test_scores_against_other_crops_or_photos_share_no_column(tmp_path, report):
    other = made_run(tmp_path / "b", recipe="galip")
    score(other, "fid-galip", 5.0, crop_size=224)
    score(other, "fid-galip", 6.0, content="c" * 64)
    rows, _ = report(made_run(tmp_path / "a", 7.0), other)
    headings = ["bbbbbbbb, 256 px", "bbbbbbbb, 224 px", "cccccccc, 256 px"]
    assert rows["model"][1:] == [f"fid-galip ({heading}) ↓" for heading in headings]
    assert rows["cafegan"][1:] == ["7.00", "n/a", "n/a"]
    assert rows["galip"][1:] == ["n/a", "5.00", "6.00"]


def test_only_finished_runs_count_and_the_others_say_why(tmp_path, report):
    states = "finished", "finished", "failed", "stopped", "running", "created", "finished"
    fids = 10.0, None, 99.0, 99.0, 99.0, None, 99.0
    runs = [
        made_run(tmp_path / f"r{n}", fid, state, seed=n % 6)
        for n, (state, fid) in enumerate(zip(states, fids, strict=True))
    ]
    runs[2].set_state("failed", cause="It diverged.")
    runs[4].set_state("running", pid=2**22 + 1)  # No process has this id.
    runs[5].checkpoints()[0].delete()
    runs[5].write_config(resolve({"run": runs[5].path, "data": "birds", "steps": 10, "seed": 5}))
    damaged = made_run(tmp_path / "damaged", 1.0)
    damaged.state_file.write_text("{")
    rows, notes = report(*runs, damaged)
    standings = "2 finished, 1 unscored, 2 failed, 1 stopped, 1 created"
    assert rows["cafegan"] == [standings, "10.00 (n=1)"]
    assert rows["damaged"] == ["1 unreadable", "n/a"]
    assert "have the seed 0. Only the first counts" in notes
    page = (tmp_path / "out.html").read_text()
    assert "r2: It diverged." in page and "r4: Its process was killed" in page


def test_a_score_that_is_not_a_number_is_shown_and_never_wins(tmp_path, report):
    runs = [made_run(tmp_path / str(n), fid, seed=n) for n, fid in enumerate([math.nan, 3.0])]
    assert report(*runs, made_run(tmp_path / "g", 5.0, recipe="galip"))[0]["cafegan"][1] == "nan"
    assert "<b>nan" not in (tmp_path / "out.html").read_text()


def test_the_table_prints_on_a_terminal_without_unicode(tmp_path):
    call = *CAFEGAN, "report", made_run(tmp_path / "run", 1.0).path, "--out", tmp_path / "out.md"
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert b"1 finished  1.00" in subprocess.run(call, env=ascii_only, capture_output=True).stdout


def test_mistakes_are_refused_and_nobodys_file_is_overwritten(tmp_path, capsys):
    run = made_run(tmp_path / "run", 1.0).path
    assert "is not a run" in refusal(capsys, "report", tmp_path, "--out", tmp_path / "a.html")
    assert ".html, .md, .csv, .tex" in refusal(capsys, "report", run, "--out", tmp_path / "a.pdf")
    for suffix in (".html", ".md", ".csv", ".tex"):
        ours, theirs = tmp_path / f"ours{suffix}", tmp_path / f"paper{suffix}"
        theirs.write_text("Years of work")
        assert "not from this command" in refusal(capsys, "report", run, "--out", theirs)
        assert theirs.read_text() == "Years of work"
        assert command("report", run, "--out", ours) == command("report", run, "--out", ours) == 0


texts = st.text(min_size=1) | st.text("\\|*_`[]()<>&#$%^~{}=+-@!;,\"' \na", min_size=1)


@given(texts | st.just(HOSTILE))
def test_any_text_stays_text_in_every_format(text):
    sheet = Sheet(["name"], [[Cell(text)]], records=[{"name": text, "number": -1.5}])
    shown = plain(text)

    html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(sheet.markdown())
    (cell,) = ElementTree.fromstring(re.search("(?s)<table>.*</table>", html)[0]).iter("td")
    assert (cell.text or "", len(cell)) == (shown, 0)

    name, number = list(csv.reader(io.StringIO(sheet.csv())))[1]
    assert name in (shown, f"'{shown}") and not name.startswith(tuple("=+-@\t\r"))
    assert number == "-1.5"

    line = sheet.latex().splitlines()[5].removesuffix(r" \\")
    commands = r"\\[&%$#_{}]|\\text[a-z]+\{\}|\{[\[*]?\}|\$\\(pm|uparrow|downarrow)\$"
    assert not set(re.sub(commands, "", line)) & set("\\&%$#_{}~^<>|[*")
