"""Each metric against another library, or against its formula."""

import hashlib
import http.server
import threading
from functools import partial
from itertools import combinations

import numpy as np
import open_clip
import pytest
import scipy.linalg
import scipy.spatial
import torch
import transformers
from helpers import DINOV2
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity
from torchvision.models import AlexNet_Weights

from benchmarks.pair import CPU
from benchmarks.textbook import open_clip_model
from cafegan.data.images import decode
from cafegan.data.sources.coco import list_coco
from cafegan.data.sources.shapes import list_shapes
from cafegan.errors import UserError
from cafegan.metrics import alignment, sets
from cafegan.metrics.dinov2 import Dinov2
from cafegan.metrics.frechet import Moments, frechet_distance
from cafegan.metrics.inception import GalipInception, StandardInception
from cafegan.metrics.lpips import Lpips
from cafegan.metrics.objects import Objects
from cafegan.models.pixels import from_bytes
from cafegan.pretrained import published_or_own

SEEDS = st.integers(0, 99)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def photos():
    """Two sizes, one enlarged by every network and one shrunk."""
    first, second = (decode(photo.read()) for photo in list_shapes(2, 0)["train"])
    return [first.resize((64, 64)), second.resize((448, 336))]


def tensors(photos):
    return [from_bytes(torch.from_numpy(np.array(photo))) for photo in photos]


def assert_near(found, expected, share):
    assert ((found - expected).norm(dim=-1) < share * expected.norm(dim=-1)).all()
    assert (expected[0] - expected[1]).norm() > 5 * share * expected[0].norm()


@given(st.integers(2, 60), st.integers(1, 7), SEEDS)
def test_frechet_distance_is_the_textbook_formula(count, batch, seed):
    rng = np.random.default_rng(seed)
    a, b = (rng.normal(size=(n, 5)) @ rng.normal(size=(5, 5)) + 9 for n in (50, count))

    def gaussian(features):
        moments = Moments(5, CPU)
        for part in torch.from_numpy(features).split(batch):
            moments.add(part)
        return moments.gaussian()

    s_a, s_b = np.cov(a.T), np.cov(b.T)
    overlap = np.sqrt(scipy.linalg.eigvals(s_a @ s_b)).real.sum()
    direct = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(s_a + s_b) - 2 * overlap
    assert frechet_distance(gaussian(a), gaussian(b)) == pytest.approx(direct, rel=1e-5)
    assert frechet_distance(gaussian(b), gaussian(a)) == pytest.approx(direct, rel=1e-5)


@given(SEEDS)
def test_kid_is_the_unbiased_cubic_mmd(seed):
    a, b = np.random.default_rng(seed).normal([[[0]], [[1]]], size=(2, 9, 4))
    within = [np.mean([(x @ y / 4 + 1) ** 3 for x, y in combinations(s, 2)]) for s in (a, b)]
    direct = sum(within) - 2 * ((a @ b.T / 4 + 1) ** 3).mean()
    assert sets.kernel_distance(*map(torch.from_numpy, (a, b)), 0) == pytest.approx(direct)


@given(SEEDS)
def test_precision_and_recall_count_the_points_inside_the_others_balls(seed):
    rng = np.random.default_rng(seed)
    narrow, wide = 0.3 * rng.normal(size=(20, 2)), rng.normal(size=(24, 2))

    def inside(points, others):
        radii = scipy.spatial.KDTree(others).query(others, 4)[0][:, -1]
        return (scipy.spatial.distance.cdist(points, others) <= radii).any(axis=1).mean()

    found = sets.precision_and_recall(torch.from_numpy(narrow), torch.from_numpy(wide))
    assert found == pytest.approx((inside(narrow, wide), inside(wide, narrow)))


@given(st.lists(st.integers(0, 4), min_size=6, max_size=20), SEEDS)
def test_diversity_is_the_mean_distance_within_captions(groups, seed):
    features = np.random.default_rng(seed).normal(size=(len(groups), 3))
    members = [features[np.equal(groups, group)] for group in set(groups)]
    direct = np.mean(
        [scipy.spatial.distance.pdist(m, "cosine").mean() for m in members if m[1:].size]
    )
    assert sets.diversity(torch.from_numpy(features), torch.tensor(groups)) == pytest.approx(direct)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=7), SEEDS)
def test_r_precision_ranks_the_caption_among_other_classes(classes, seed):
    rng, classes = np.random.default_rng(seed), np.array([*classes, 5])
    rivals = alignment.distractors(classes, rng)
    texts = rng.normal(size=(len(classes), 3))
    images = texts + rng.normal(size=texts.shape)
    distances = scipy.spatial.distance.cdist(images, texts, "cosine")
    hits = []
    for row, own in enumerate(classes):
        assert set(rivals[row]) == set(np.flatnonzero(classes != own))
        hits.append(distances[row, row] < distances[row, classes != own].min())
    inputs = map(torch.from_numpy, (images, texts, rivals, np.arange(len(classes))))
    assert alignment.r_precision(*inputs) == pytest.approx(np.mean(hits))


def test_standard_features_are_torch_fidelitys_and_clean_ones_use_pillow(photos, seeded_weights):
    file = seeded_weights["inception"]
    theirs = FeatureExtractorInceptionV3("theirs", ["2048"], file)
    planes = [torch.from_numpy(np.array(photo)).permute(2, 0, 1)[None] for photo in photos]
    expected = torch.cat([theirs(image)[0] for image in planes])
    assert_near(StandardInception(False, file)(tensors(photos)), expected, 1e-4)

    def through_pillow(photo):
        bands = [band.convert("F").resize((299, 299), Image.BICUBIC) for band in photo.split()]
        floats = (torch.from_numpy(np.stack(bands)).clamp(0, 255)[None] - 128) / 128
        with theirs.Conv2d_1a_3x3.register_forward_pre_hook(lambda *_: floats):
            return theirs(planes[0])[0]

    expected = torch.cat([through_pillow(photo) for photo in photos])
    assert_near(StandardInception(True, file)(tensors(photos)), expected, 1e-4)


def test_lpips_is_torchmetrics(photos, seeded_weights, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    cached = tmp_path / "hub/checkpoints" / AlexNet_Weights.IMAGENET1K_V1.url.rpartition("/")[2]
    cached.parent.mkdir(parents=True)
    cached.symlink_to(seeded_weights["alexnet"])
    pair = tensors(photo.resize((64, 64)) for photo in photos)
    expected = LearnedPerceptualImagePatchSimilarity()(*(x.permute(2, 0, 1)[None] for x in pair))
    assert expected > 0.01
    assert float(Lpips(seeded_weights["alexnet"])(*pair)) == pytest.approx(float(expected))


def test_dinov2_is_transformers(photos):
    plain = {"size": {"height": 224, "width": 224}, "do_center_crop": False}
    inputs = transformers.AutoImageProcessor.from_pretrained(DINOV2, **plain)(
        photos, return_tensors="pt"
    )
    theirs, ours = transformers.AutoModel.from_pretrained(DINOV2), Dinov2(DINOV2)
    expected = theirs(**inputs).pooler_output
    assert_near(ours.embed(inputs["pixel_values"]), expected, 1e-4)
    assert_near(ours(tensors(photos)), expected, 0.05)  # Theirs rounds again after resizing.


def test_clip_sees_pictures_as_its_own_preprocessing_gives_them(photos, clip):
    inputs = torch.stack([open_clip.image_transform(224, is_train=False)(p) for p in photos])
    expected = open_clip_model(clip).encode_image(inputs)
    assert_near(alignment.ClipFeatures(clip, "clip")(tensors(photos)), expected, 0.03)


def test_published_weights_are_downloaded_and_checked_or_else_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    torch.save({"w": torch.ones(1)}, own := tmp_path / "own.pth")
    name = f"net-{hashlib.sha256(own.read_bytes()).hexdigest()[:8]}"
    for served in (name, "net-00000000"):
        (tmp_path / f"{served}.pth").symlink_to(own)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{{}}.pth".format
        assert published_or_own(url(name), None, "net") == ({"w": 1}, name)
        for wrong in ("net-00000000", "absent-00000000"):
            with pytest.raises(UserError, match="--weights net=FILE"):
                published_or_own(url(wrong), None, "net")
        server.shutdown()
    assert published_or_own(url(name), None, "net")[1] == name
    assert published_or_own(url(name), str(own), "net")[1] == name
    assert published_or_own(url("net-00000000"), str(own), "net")[1].startswith("own weights")


def test_weights_of_another_network_are_refused(seeded_weights):
    with pytest.raises(UserError, match="not FID's Inception"):
        StandardInception(False, seeded_weights["alexnet"])
    with pytest.raises(UserError, match="not torchvision's AlexNet"):
        Lpips(seeded_weights["inception"])
    with pytest.raises(UserError, match="not a plain DINOv2"):
        Dinov2("timm/inception_v3.tv_in1k")


@torch.no_grad()
def test_the_detector_finds_boxes_that_people_drew(shared):
    photos = list_coco([shared("data/coco-100")], None)[1]["test"]
    photo = next(p for p in photos if len(p.boxes) == 1 and min(p.boxes[0][2:]) > 100)
    image = from_bytes(torch.from_numpy(np.array(decode(photo.read()))))
    sides = [crop.shape[1::-1] for crop in Objects(GalipInception()).crops(image)]
    assert pytest.approx(photo.boxes[0][2:], rel=0.15) in map(tuple, sides)
