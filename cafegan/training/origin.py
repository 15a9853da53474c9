"""What a run begins from: nothing, a checkpoint, or the weights of another model."""

from dataclasses import dataclass
from typing import Self

from cafegan.config.schema import Config
from cafegan.console import say
from cafegan.inference.weights import ModelWeights, under
from cafegan.models.networks import Networks
from cafegan.models.warm_start import warm_start
from cafegan.pretrained import read_weights
from cafegan.runs.checkpoints import GENERATOR_FILE, TRAINING_FILE, Checkpoint
from cafegan.runs.stored import DISCRIMINATOR_FILE, StoredModel
from cafegan.training.average import Average
from cafegan.training.step import Step


@dataclass(frozen=True)
class Origin:
    checkpoint: Checkpoint | None
    model: StoredModel | None
    """`--init`'s, until the run has a checkpoint."""
    weights: ModelWeights

    @classmethod
    def read(cls, checkpoint: Checkpoint | None, model: StoredModel | None) -> Self:
        folder = checkpoint.path if checkpoint else model.folder if model else None
        weights = ModelWeights.read(folder / GENERATOR_FILE) if folder else ModelWeights()
        return cls(checkpoint, model, weights)

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    def initialise(self, networks: Networks, config: Config) -> None:
        """Before the optimisers are made, since a backend may take its own copy of the weights."""
        if self.model is None:
            return
        warm_start(networks.generator, self.weights.generator)
        folder, theirs = self.model.folder, {}
        if (folder / DISCRIMINATOR_FILE).is_file():
            theirs = read_weights(folder / DISCRIMINATOR_FILE)
        elif (folder / TRAINING_FILE).is_file():
            theirs = under("d/weights/", read_weights(folder / TRAINING_FILE))
        ours = networks.discriminator.state_dict()
        fits = {k: v.shape for k, v in theirs.items()} == {k: v.shape for k, v in ours.items()}
        if fits:
            networks.discriminator.load_state_dict(theirs)
        say(f"{'G and D start' if fits else 'D is new, and G starts'} from {config.init}.")

    def restore(self, step: Step, average: Average) -> None:
        if self.checkpoint is None:
            average.load(step.networks.generator.state_dict())
            return
        state = read_weights(self.checkpoint.path / TRAINING_FILE)
        step.g.load(under("g/", state))
        step.d.load(under("d/", state))
        average.load(self.weights.generator)
