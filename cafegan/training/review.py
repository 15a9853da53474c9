"""Looking at the averaged generator during a run: picture grids and FID."""

from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from cafegan.config.data import location_name
from cafegan.config.metrics import METRICS
from cafegan.config.schema import Config
from cafegan.console import say
from cafegan.data.index import Index
from cafegan.data.order import fixed_prompts
from cafegan.devices import release_memory
from cafegan.evaluation.judges import Judges
from cafegan.evaluation.passes import Passes
from cafegan.evaluation.pictures import Drawn, crop_side_for
from cafegan.evaluation.reference import Reference
from cafegan.evaluation.scoring import Evaluation
from cafegan.inference.model import draw
from cafegan.inference.pictures import grid, save_png
from cafegan.models.noise import truncated
from cafegan.models.text import TextEncoder
from cafegan.runs.checkpoints import checkpoint_name
from cafegan.runs.folder import RunFolder
from cafegan.training.average import Average
from cafegan.training.reporting import refresh_report
from cafegan.training.saving import Saver
from cafegan.training.tracking import Tracker

GRID_PROMPTS, GRID_NOISES, GRID_CANDIDATES = 8, 3, 256


class Review:
    """It works on a copy and draws no random number, so it never changes what is trained."""

    def __init__(
        self,
        config: Config,
        total_steps: int,
        passes: Passes,
        encoder: TextEncoder,
        index: Index,
        scored: bool,
        tracker: Tracker,
    ) -> None:
        """`index` gives the prompts and, if the run is `scored`, the real photos."""
        self.config, self.total_steps, self.passes = config, total_steps, passes
        self.encoder, self.index, self.scored, self.tracker = encoder, index, scored, tracker
        self.run, self.ranks = RunFolder(config.run), passes.ranks
        self.truncation = config.model.generator.truncation
        self._judges = Judges(self.ranks.device)

    def scores_at(self, step: int) -> bool:
        return self.scored and self._due(step, self.config.eval_every)

    def __call__(self, step: int, average: Average, saver: Saver) -> None:
        """Do what is due at `step` and not yet on disk, which also covers a resumed run."""
        draws = self.ranks.is_main and self._due(step, self.config.sample_every)
        if draws and not self._grid_file(step).exists():
            self._draw(step, average)
        if self.scores_at(step) and not self.ranks.on_main(lambda: saver.checkpoint(step).scores):
            self._score(step, average, saver)
            release_memory()  # The step needs what scoring and its graph held.

    def _due(self, step: int, every: int) -> bool:
        return step > 0 and every > 0 and (step % every == 0 or step == self.total_steps)

    def _grid_file(self, step: int) -> Path:
        return self.run.sample_folder / f"{checkpoint_name(step)}.png"

    def _draw(self, step: int, average: Average) -> None:
        captions, noise, text = self._grid_inputs
        pictures = draw(average.ready(), noise.to(self.ranks.device), text.to(self.ranks.device))
        self.tracker.log_pictures(step, pictures[::GRID_NOISES], captions)
        save_png(grid(pictures, captions), self._grid_file(step))

    def _score(self, step: int, average: Average, saver: Saver) -> None:
        samples, index = self.config.eval_samples, self.index
        drawn = Drawn(
            average.ready(),
            self.encoder,
            index,
            samples,
            0,
            self.truncation,
            self.config.cuda_graph,
        )
        config = self.config
        reference = Reference(index, crop_side_for(config.model.generator.side))
        evaluation = Evaluation(
            drawn, config.scored_metrics, reference, self._judges, self.passes, 0
        )
        scores = evaluation.run(location_name(config.eval_data or config.data or "shapes"))

        def record() -> None:
            saver.wait()
            self.run.log.amend(step, scores["metrics"])
            self.tracker.log(step, scores["metrics"])
            saver.checkpoint(step).write_scores(scores)
            refresh_report(self.run)

        self.ranks.on_main(record)
        figures = [
            f"{name} {x:.{METRICS[name].decimals}f}" for name, x in scores["metrics"].items()
        ]
        say(f"Step {step}: {', '.join(figures)} on the {index.split.name} split")

    @cached_property
    def _grid_inputs(self) -> tuple[list[str], Tensor, Tensor]:
        index, noise_width = self.index, self.config.model.generator.noise_width
        # The seed is fixed, so that different runs' grids show the same prompts.
        chosen = fixed_prompts(index.caption_counts, GRID_CANDIDATES, noise_width, 0)
        distinct = list(dict.fromkeys(map(index.caption, chosen.samples, chosen.captions)))
        captions = list(self.config.sample_prompts) or distinct[:GRID_PROMPTS]
        noise = torch.from_numpy(chosen.noise[: len(captions) * GRID_NOISES])
        text = self.encoder.encode(captions).repeat_interleave(GRID_NOISES, dim=0)
        return captions, truncated(noise, self.truncation), text
