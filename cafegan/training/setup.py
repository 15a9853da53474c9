"""All that a run needs before its first step, loaded and checked, with nothing yet written."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from cafegan.config.schema import Config
from cafegan.console import say
from cafegan.data.index import Index
from cafegan.data.leaks import check_unseen
from cafegan.errors import UserError
from cafegan.inference.weights import ModelWeights
from cafegan.models.clip import Clip
from cafegan.models.networks import Networks
from cafegan.models.text import TextEncoder, text_encoder
from cafegan.training.inputs import Inputs
from cafegan.training.origin import Origin
from cafegan.training.weights import load_judges


@dataclass(frozen=True)
class Setup:
    clip: Clip
    networks: Networks
    encoder: TextEncoder
    train: Index
    test: Index | None
    companions: ModelWeights
    """What each of the run's generator files holds besides the generator."""

    @classmethod
    def load(cls, config: Config, inputs: Inputs, origin: Origin, device: torch.device) -> Self:
        clip = Clip(config.model.clip)
        networks = Networks.build(config.model, clip, config.seed, device)
        encoder = text_encoder(config.model, clip, origin.weights.text_encoder).to(device)
        train, test = Index(inputs.train), Index(inputs.test) if inputs.test else None
        photos = np.union1d(origin.weights.photos, train.photo_ids)
        if test is None and config.eval_every:
            say("The dataset has no test split, so FID is skipped. --eval-data names one.")
        if test is not None and inputs.scored:
            if len(test) < 2:
                raise UserError("FID needs 2 or more test photos. Add some, or --eval-every 0.")
            cure = "Give held-out photos with --eval-data, or skip FID with --eval-every 0."
            check_unseen(photos, test.photo_ids, cure)
            load_judges(config)  # A failed download should stop the run now, and not hours in.
        return cls(clip, networks, encoder, train, test, ModelWeights({}, encoder.tensors, photos))
