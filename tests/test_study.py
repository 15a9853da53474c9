"""`study`: blinding, the page in a browser, and the tally."""

import base64
import csv
import io
import json
import re

import numpy as np
import pytest
from browsing import chromium
from helpers import command, refusal, wait_until
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from scipy.stats import binomtest
from selenium.webdriver import ActionChains, Keys

import cafegan
from cafegan.data.dataset import Dataset
from cafegan.data.index import Index
from cafegan.reports.study.interval import Vote, interval
from cafegan.reports.study.key import Key

HOSTILE = "</script><script>document.title='ran'</script><img src=x>"
PROMPTS = [HOSTILE, "=1+1", "ein grüner Vogel 🐦", *(f"bird {n}" for n in range(37))]
# Each contender's pictures are of one pure colour, so the tests can see through the blinding.
COLOURS = {"redmodel": (255, 0, 0), "greenmodel": (0, 255, 0), "bluemodel": (0, 0, 255)}


@pytest.fixture
def folders(tmp_path):
    tags = PngInfo()
    tags.add_text("Software", "secretmaker")
    kinds = [
        ("png", (32, 32), {"pnginfo": tags}),
        ("jpg", (48, 64), {"comment": "secretmaker", "icc_profile": b"secretmaker"}),
        ("webp", (40, 40), {}),
    ]
    for (name, colour), (suffix, size, options) in zip(COLOURS.items(), kinds, strict=True):
        (tmp_path / name).mkdir()
        for number, prompt in enumerate(sorted(PROMPTS, reverse=suffix == "jpg")):
            path = tmp_path / name / f"{name}{number}.{suffix}"
            Image.new("RGB", size, colour).save(path, **options)
            path.with_suffix(".txt").write_text(prompt + "\n")
    return [tmp_path / name for name in COLOURS]


def built(out, *arguments):
    assert command("study", "build", *arguments, "--out", out) == 0
    return Key.read(out)


def strips_of(study):
    found = re.findall(r"data:image/jpeg;base64,([^\"]+)", (study / "study.html").read_text())
    return [base64.b64decode(text) for text in found]


def pictures_of(strip):
    pixels = np.asarray(Image.open(io.BytesIO(strip)))
    return np.split(pixels, pixels.shape[1] // pixels.shape[0], axis=1)


def answer_file(path, key, participant, wins, **fields):
    """The first contender is on the left, against the second."""
    answers = [
        {"prompt": n, "left": item.makers.index(0), "right": item.makers.index(1)}
        | {"choice": "left" if won else "right"}
        for n, (item, won) in enumerate(zip(key.items, wins, strict=False))
    ]
    header = {"format": "cafegan-study", "version": 1, "study": key.study}
    body = {"participant": participant, "saved": "2030-01-01T10:00:00.000Z", "answers": answers}
    path.write_text(json.dumps(header | body | fields))


def tallied(capsys, *arguments):
    capsys.readouterr()
    assert command("study", "tally", *arguments, "--json") == 0
    return json.loads(capsys.readouterr().out)


def test_only_the_key_says_who_made_which_picture(tmp_path, folders):
    key = built(tmp_path / "study", *folders)
    page, strips = (tmp_path / "study/study.html").read_text(), strips_of(tmp_path / "study")
    assert not any(word in page for word in (*COLOURS, "secretmaker", "makers", tmp_path.name))
    assert sorted(item.prompt for item in key.items) == sorted(PROMPTS)
    for item, strip in zip(key.items, strips, strict=True):
        image = Image.open(io.BytesIO(strip))
        assert image.size == (96, 32) and all(name.startswith("jfif") for name in image.info)
        assert [picture.mean((0, 1)).argmax() for picture in pictures_of(strip)] == item.makers
    assert {item.makers[0] for item in key.items} == {0, 1, 2}

    again = built(tmp_path / "again", *folders)
    assert [item.prompt for item in again.items] == [item.prompt for item in key.items]
    assert again.items != key.items and again.study != key.study


def test_models_draw_the_test_splits_captions(tmp_path, trained, shapes):
    contenders = trained, trained / "checkpoints/step-00000002"
    key = built(tmp_path / "study", *contenders, "--data", shapes, "--count", 2, "--seed", 7)
    prompts = [item.prompt for item in key.items]
    assert len(set(prompts) & set(Index(Dataset.open(shapes).split("test")).shard_captions(0))) == 2
    model = cafegan.load(trained)
    own, other_seed = (np.asarray(p, float) for p in model.generate(prompts[1], 8, count=2))
    shown = pictures_of(strips_of(tmp_path / "study")[1])
    ours, theirs = (shown[key.items[1].makers.index(number)] for number in (0, 1))
    assert abs(ours - own).mean() < min(abs(theirs - own).mean(), abs(ours - other_seed).mean())


def test_prompts_are_those_that_every_folder_has(tmp_path, folders, capsys):
    (folders[1] / "greenmodel0.txt").write_text("another bird")
    assert len(built(tmp_path / "shared", *folders).items) == len(PROMPTS) - 1
    assert f"only {len(PROMPTS) - 1} different prompts" in capsys.readouterr().err
    file = tmp_path / "prompts.txt"
    file.write_text("bird 1\n\n=1+1\nbird  1\n")
    key = built(tmp_path / "listed", *folders, "--prompts", file)
    assert sorted(item.prompt for item in key.items) == ["=1+1", "bird 1"]
    file.write_text("another bird")
    call = "study", "build", *folders, "--prompts", file, "--out", tmp_path / "new"
    assert "redmodel has no picture for 1 of the prompts" in refusal(capsys, *call)


def test_a_study_that_cannot_work_is_refused(tmp_path, folders, trained, shapes, capsys):
    def refused(*arguments, out=tmp_path / "new"):
        return refusal(capsys, "study", "build", *arguments, "--out", out)

    assert "two or more" in refused(folders[0])
    assert "different --names" in refused(folders[0], folders[0])
    assert "different --names" in refused(*folders, "--names", "a", "b")
    assert "does not exist" in refused(folders[0], tmp_path / "absent")
    assert "need prompts" in refused(trained, trained, "--names", "a", "b")
    assert "no prompt of which every contender" in refused(*folders, "--data", shapes)
    key = built(tmp_path / "old", *folders)
    assert "not empty" in refused(*folders, out=tmp_path / "old")
    assert Key.read(tmp_path / "old") == key
    (folders[0] / "redmodel3.png").write_text("no picture")
    assert "redmodel3" in refused(*folders)
    for caption in folders[0].glob("*.txt"):
        caption.unlink()
    assert "no captioned picture" in refused(*folders)
    assert not (tmp_path / "new").exists()


def test_a_participant_takes_the_study_in_a_browser(tmp_path, folders, capsys):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS[:4]))
    study, downloads = tmp_path / "study", tmp_path / "downloads"
    built(study, *folders[:2], "--prompts", tmp_path / "prompts.txt", "--question", HOSTILE)
    seen = []

    def press(*keys):
        ActionChains(browser).pause(0.25).send_keys(*keys).perform()

    def left_is_red(number):
        wait_until(lambda: browser.texts("#count") == [f"{number} of 4"], seconds=20)
        seen.append(browser.one("#prompt").text)
        script = "return arguments[0].getContext('2d').getImageData(31, 9, 1, 1).data[0]"
        return browser.execute_script(script, browser.one("#left canvas")) > 200

    with chromium(downloads) as browser:
        browser.get((study / "study.html").as_uri())
        assert browser.one("#welcome .large").text == HOSTILE
        press(Keys.ENTER)
        press(Keys.LEFT if left_is_red(1) else Keys.RIGHT)
        press(Keys.RIGHT if left_is_red(2) else Keys.LEFT)  # A slip, which is taken back.
        left_is_red(3)
        press(Keys.BACKSPACE)
        press("1" if left_is_red(2) else "2")
        before = left_is_red(3), seen[-1]
        browser.one("#save-early").click()
        wait_until(lambda: list(downloads.glob("*.json")), seconds=20)

        browser.refresh()
        assert (left_is_red(3), seen[-1]) == before
        press(Keys.RIGHT if before[0] else Keys.LEFT)  # The one vote for green.
        side = "#left" if left_is_red(4) else "#right"
        ActionChains(browser).pause(0.25).click(browser.one(side)).perform()
        wait_until(lambda: len(list(downloads.glob("*.json"))) == 2, seconds=20)
        browser.refresh()
        assert (downloads / browser.one("#file").text).exists()
        assert set(seen) == set(PROMPTS[:4]) and browser.title == "Picture study"
        browser.assert_quiet()

    result = tallied(capsys, study, downloads)
    (row,) = result["preferences"]
    assert (row["contender"], row["preferred"], row["votes"]) == ("redmodel", 0.75, 4)
    assert ["same participant" in why for why in result["left_out"].values()] == [True]


def test_the_tally_copes_with_what_comes_back(tmp_path, folders, capsys):
    study = tmp_path / "study"
    key = built(study, *folders[:2], "--count", 4, "--names", "=ours", "<b>theirs")
    assert "No answers to count" in refusal(capsys, "study", "tally", study)
    answer_file(study / "ann.json", key, "ann", [1, 1, 1, 0], saved="2030-01-01T11:00:00Z")
    answer_file(study / "ann-early.json", key, "ann", [0, 0], saved="2031-01-01T00:00:00Z")
    answer_file(study / "ann-old.json", key, "ann", [0, 0, 0, 0])
    answer_file(study / "bo.json.txt", key, "bo", [1, 0])
    answer_file(study / "none.json", key, "cy", [])
    answer_file(study / "foreign.json", key, "di", [0] * 4, study="another")
    answer_file(study / "newer.json", key, "ed", [0] * 4, version=2)
    vote = {"prompt": 0, "left": 0, "right": 1, "choice": "left"}
    unfit = [vote, vote], [vote | {"prompt": 4}], [vote | {"left": 1}], [vote | {"right": 2}]
    for number, answers in enumerate([*unfit, [vote | {"prompt": -1}], [vote | {"choice": "up"}]]):
        answer_file(study / f"unfit{number}.json", key, "flo", [], answers=answers)
    cut = (study / "ann.json").read_bytes()[:150]
    for number, content in enumerate([cut, b"", b"\xff\xfe\x00", b"[1]", b"[" * 10**5]):
        (study / f"damaged{number}.json").write_bytes(content)

    result = tallied(capsys, study, study, study / "ann.json", "--out", tmp_path / "out.csv")
    (row,) = result["preferences"]
    assert (row["preferred"], row["votes"], row["participants"]) == (4 / 6, 6, 2)
    reasons = {file.rpartition("/")[2]: why for file, why in result["left_out"].items()}
    assert len(reasons) == 16 and "another study" in reasons["foreign.json"]
    assert sum("damaged" in why for why in reasons.values()) == 11
    assert "1 participant(s) did not finish" in " ".join(result["notes"])
    (line,) = csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text()))
    assert (line["contender"], float(line["low"])) == ("'=ours", row["low"])

    (row,) = tallied(capsys, study / "key.json", study, "--complete-only")["preferences"]
    assert (row["preferred"], row["votes"]) == (0.75, 4)
    assert "not a study's whole key" in refusal(capsys, "study", "tally", study / "ann.json")
    assert "does not exist" in refusal(capsys, "study", "tally", study, tmp_path / "absent")


def test_three_contenders_are_also_tallied_against_all_others(tmp_path, folders, capsys):
    key = built(tmp_path / "study", *folders, "--count", 4)
    answer_file(tmp_path / "study/a.json", key, "ann", [1, 1, 1, 0])
    green_and_blue = key.model_copy(deep=True)
    for item in green_and_blue.items:
        item.makers[:] = [(maker - 1) % 3 for maker in item.makers]
    answer_file(tmp_path / "study/b.json", green_and_blue, "bo", [1, 1, 0, 0])
    rows = tallied(capsys, tmp_path / "study")["preferences"]
    assert {(row["contender"], row["against"]): row["preferred"] for row in rows} == {
        ("redmodel", "greenmodel"): 3 / 4,
        ("greenmodel", "bluemodel"): 2 / 4,
        ("redmodel", "all others"): 3 / 4,
        ("greenmodel", "all others"): 3 / 8,
        ("bluemodel", "all others"): 2 / 4,
    }


def votes_of(wins):
    return [Vote(str(person), prompt, bool(won)) for (person, prompt), won in np.ndenumerate(wins)]


@pytest.mark.parametrize(("people", "prompts"), [(5, 40), (30, 20)])
def test_intervals_cover_the_truth_when_people_and_prompts_have_leanings(people, prompts):
    chance = np.random.default_rng(0)
    ours, naive = [], []
    for _ in range(200):
        leanings = chance.normal(size=(people, 1)) + chance.normal(size=prompts)
        wins = leanings + chance.logistic(size=(people, prompts)) > 0
        ours.append(interval(votes_of(wins)))
        naive.append(abs(wins.mean() - 0.5) < 0.98 / wins.size**0.5)
    assert np.mean(naive) < 0.65
    assert 0.93 <= np.mean([low < 0.5 < high for low, high in ours]) <= 0.995


def test_independent_votes_get_wilsons_interval():
    votes = [Vote(str(number), number, number < 1400) for number in range(2000)]
    assert interval(votes) == pytest.approx(
        binomtest(1400, 2000).proportion_ci(0.95, "wilson"), 1e-4
    )


@given(
    st.lists(
        st.builds(Vote, st.sampled_from("abcde"), st.integers(0, 9), st.booleans()), min_size=1
    )
)
def test_an_interval_holds_its_share_and_mirrors(votes):
    low, high = interval(votes)
    assert 0 <= low <= np.mean([vote.won for vote in votes]) <= high <= 1 and low < high
    mirrored = interval([vote._replace(won=not vote.won) for vote in votes])
    assert mirrored == pytest.approx((1 - high, 1 - low), abs=1e-9)
