import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import QUICK, SHARED, train
from hypothesis import settings
from slurm_jobs import cluster, empty_the_queue
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torchvision.models import alexnet

from cafegan.config.schema import ClipConfig
from cafegan.data.sources.shapes import list_shapes
from cafegan.data.writer import write_dataset
from cafegan.evaluation.judges import Judges
from cafegan.metrics.features import FeatureNetwork
from cafegan.metrics.inception import inception_weights
from cafegan.models.clip import Clip

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Tests never touch the user's cache or W&B account."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as changes:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            changes.delenv(name)
        for name in (
            "CAFEGAN_CACHE",
            "NETRC",
            "WANDB_CONFIG_DIR",
            "WANDB_CACHE_DIR",
            "XDG_STATE_HOME",
        ):
            changes.setenv(name, str(home / name))
        changes.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
        yield


@pytest.fixture(scope="session")
def clip():
    inception_weights()
    return Clip(ClipConfig())


@pytest.fixture(scope="session")
def shapes(tmp_path_factory, clip):
    """Uneven shards of 24, 24 and 6 samples."""
    out = tmp_path_factory.mktemp("data") / "shapes"
    write_dataset("shapes", list_shapes(54, 9), out, samples_per_shard=24)
    return out


@pytest.fixture(scope="session")
def trained(tmp_path_factory, shapes):
    """A finished run of 6 steps, which tests must not change."""
    run = tmp_path_factory.mktemp("trained") / "run"
    train(run, shapes, *QUICK, "--steps", 6, "--checkpoint-every", 2, "--sample-every", 4)
    return run


@pytest.fixture(scope="session")
def seeded_weights(tmp_path_factory):
    """Files for the two networks that the model hub does not have."""
    folder, port = tmp_path_factory.mktemp("weights"), FeatureExtractorInceptionV3
    with torch.random.fork_rng(), patch.object(port, "load_state_dict"), patch("torch.load"):
        torch.manual_seed(0)
        networks = {"inception": port("seeded", ["2048"], "unread"), "alexnet": alexnet()}
        for name, network in networks.items():
            for key, weight in network.state_dict().items():
                if weight.dim() == 4:  # The default would shrink every picture to one feature.
                    torch.nn.init.kaiming_normal_(weight)
                elif key.endswith(("running_mean", "bn.bias")):
                    weight.normal_(std=0.05)
            torch.save(network.state_dict(), folder / name)
    return {name: str(folder / name) for name in networks}


@pytest.fixture(scope="session")
def one_cluster():
    with cluster() as folder:
        yield folder


@pytest.fixture
def slurm(one_cluster, tmp_path, monkeypatch, clip):
    monkeypatch.chdir(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "PATH", f"{one_cluster}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}"
        )
        patch.setenv("OMP_NUM_THREADS", "1")  # As torchrun sets it: other threads round otherwise.
        yield one_cluster
        monkeypatch.undo()
        empty_the_queue()


@pytest.fixture
def shared():
    def find(name) -> Path:
        if not (SHARED / name).exists():
            pytest.skip(f"../shared/{name} is absent: it holds research-only data")
        return SHARED / name

    return find


class Thumbnails(FeatureNetwork):
    identity, width, unrounded = "thumbnails", 12, True

    def __call__(self, images):
        planes = [image.permute(2, 0, 1) for image in images]
        return torch.stack(
            [100 * torch.nn.functional.adaptive_avg_pool2d(p, 2).flatten() for p in planes]
        )


@pytest.fixture
def quick_judge(monkeypatch):
    """For tests of the records. Others hold the real networks to their libraries."""
    monkeypatch.setattr(Judges, "of", lambda self, metric: Thumbnails())
