"""`study`: blinding, the page in a browser, and the tally."""

import base64
import csv
import io
import json
import re
import time

import numpy as np
import pytest
from browsing import DESKTOP, PHONE, chromium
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


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def browser(downloads):
    with chromium(downloads) as browser:
        yield browser


def left_is_red(browser, count):
    wait_until(lambda: browser.texts("#count") == [count], seconds=20)
    script = (
        "return document.querySelector('canvas').getContext('2d').getImageData(9, 9, 1, 1).data[0]"
    )
    return browser.execute_script(script) > 200


def look():
    time.sleep(0.51)


def saved_file(browser, downloads):
    file = downloads / browser.texts("#file")[0]
    wait_until(lambda: file.exists() and file.stat().st_size, seconds=20)
    return file


def test_a_participant_takes_the_study_by_keys(tmp_path, folders, browser, downloads, capsys):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS[:3]))
    study = tmp_path / "study"
    built(study, *folders[:2], "--prompts", tmp_path / "prompts.txt", "--question", HOSTILE)
    seen = set()

    def press(*keys):
        ActionChains(browser).send_keys(*keys).perform()

    def vote(count, for_red, keys=(Keys.LEFT, Keys.RIGHT)):
        key = keys[left_is_red(browser, count) != for_red]
        seen.update(browser.texts("#prompt"))
        look()
        press(key)

    browser.visit(study / "study.html")
    assert browser.texts("#welcome .large") == [HOSTILE]
    press(Keys.ENTER)
    vote("1 of 3", for_red=False)  # A slip, which is taken back.
    press(Keys.BACKSPACE)
    vote("1 of 3", for_red=True, keys="12")
    before = left_is_red(browser, "2 of 3"), browser.texts("#prompt")
    browser.click("#save-early")
    early = saved_file(browser, downloads)

    browser.refresh()
    assert (left_is_red(browser, "2 of 3"), browser.texts("#prompt")) == before
    vote("2 of 3", for_red=False)
    vote("3 of 3", for_red=True)
    final = saved_file(browser, downloads)
    assert seen == set(PROMPTS[:3]) and browser.title == "Picture study"
    browser.assert_quiet()

    result = tallied(capsys, study, early, final)
    (row,) = result["preferences"]
    assert (row["contender"], row["preferred"], row["votes"]) == ("redmodel", 2 / 3, 3)
    assert list(result["left_out"]) == [str(early)]


@pytest.mark.parametrize("size", [DESKTOP, PHONE])
def test_a_double_click_is_one_vote_and_the_last_can_be_changed(
    tmp_path, folders, browser, downloads, capsys, size
):
    study = tmp_path / "study"
    built(study, *folders[:2], "--count", 2)
    browser.visit(study / "study.html", size)

    def vote(count, for_red):
        side = "#left" if left_is_red(browser, count) == for_red else "#right"
        look()
        browser.click(side, again_after=0.25)

    # As on an idle machine, each pair counts as shown from the instant of the click before it.
    instant = "addEventListener('click', (e) => (performance.now = () => e.timeStamp), true)"
    browser.execute_script(instant)
    # Whatever the fonts, Start then lies where a picture will.
    place = "Object.assign(arguments[0].style, {position: 'fixed', left: '30%', top: '35%'})"
    browser.execute_script(place, browser.one("#start"))
    browser.click("#start", again_after=0.25)
    left_is_red(browser, "1 of 2")
    pictures = [browser.box(f"#{side} canvas") for side in ("left", "right")]
    assert pictures[0]["width"] == pictures[1]["width"] >= (230 if size == PHONE else 400)
    assert all(0 < box["top"] < box["bottom"] < size[1] for box in pictures)
    assert browser.execute_script("return scrollY") == 0

    vote("1 of 2", for_red=True)
    vote("2 of 2", for_red=False)
    slip = saved_file(browser, downloads)
    # The correction is the later file even on a clock that was set back.
    browser.execute_script("Date.now = () => 0")
    look()
    browser.click("#correct", again_after=0.25)
    vote("2 of 2", for_red=True)
    corrected = saved_file(browser, downloads)
    assert corrected.name == f"{slip.stem}-2.json"
    browser.assert_quiet()

    assert tallied(capsys, study, slip)["preferences"][0]["preferred"] == 0.5
    (row,) = tallied(capsys, study, slip, corrected)["preferences"]
    assert (row["preferred"], row["votes"]) == (1, 2)


def test_a_participants_latest_file_counts_even_if_it_is_shorter(tmp_path, folders, capsys):
    study = tmp_path / "study"
    key = built(study, *folders[:2], "--count", 4)
    answer_file(study / "old.json", key, "ann", [0, 0, 0, 0], saved="2030-01-01T12:00:00+02:00")
    answer_file(study / "corrected.json", key, "ann", [0, 1], saved="2030-01-01T11:00:00Z")
    (row,) = tallied(capsys, study)["preferences"]
    assert (row["preferred"], row["votes"]) == (0.5, 2)
    assert "2 of 4 answers" in refusal(capsys, "study", "tally", study, "--complete-only")


def test_the_tally_copes_with_what_comes_back(tmp_path, folders, capsys):
    study = tmp_path / "study"
    key = built(study, *folders[:2], "--count", 4, "--names", "=ours", "<b>theirs")
    assert "No answers to count" in refusal(capsys, "study", "tally", study)
    answer_file(study / "ann.json", key, "ann", [1, 1, 1, 0], saved="2030-01-01T11:00:00Z")
    answer_file(study / "ann-early.json", key, "ann", [0, 0], saved="2030-01-01T09:00:00Z")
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
