"""From `evaluate`'s request to its result: opening both sides, guarding, and keeping records."""

from contextlib import suppress
from pathlib import Path
from statistics import median_low
from typing import Any

from PIL import Image

from cafegan.config.data import location_name
from cafegan.config.evaluation import EvaluationRequest
from cafegan.config.metrics import FRECHET_METRICS, MOST_SAMPLES
from cafegan.console import say
from cafegan.data.dataset import Dataset
from cafegan.data.index import Index
from cafegan.data.leaks import check_unseen
from cafegan.errors import UserError
from cafegan.evaluation.judges import Judges
from cafegan.evaluation.passes import Passes, Seen
from cafegan.evaluation.pictures import Captioned, Drawn, Folder, crop_side_for
from cafegan.evaluation.reference import Reference
from cafegan.evaluation.scoring import Evaluation
from cafegan.evaluation.statistics import Statistics
from cafegan.inference.model import Model
from cafegan.models.pixels import to_bytes
from cafegan.ranks import Ranks
from cafegan.reports.page import refresh
from cafegan.runs.checkpoints import Checkpoint
from cafegan.runs.folder import RunFolder
from cafegan.runs.scores import record_evaluation
from cafegan.runs.stored import find_model, is_model
from cafegan.scratch import output
from cafegan.storage import PARTIAL, check_new, file_hash, remove


class Job:
    """Making one checks all that can be checked, and downloads the networks."""

    def __init__(self, request: EvaluationRequest, ranks: Ranks) -> None:
        self.request, self.ranks = request, ranks
        ranks.on_main(lambda: _check_outputs(request))
        index = None
        if request.data:
            index = Index(Dataset.open(request.data, bare=request.split).split(request.split))
        elif request.split != "test":
            raise UserError("--split names a part of --data. Give --data, or leave --split out.")
        folder, file = None, None
        if request.reference and request.reference.is_dir():
            folder = Folder(request.reference)
        elif request.reference:
            file = Statistics.read(request.reference, request.reference_protocol)

        self.notes: list[str] = []
        self.about: dict[str, Any]
        self.run_of_model: RunFolder | None = None
        path = Path(request.model).expanduser()
        if path.is_dir() and not is_model(path):
            pictures, side = self._open_folder(path)
        else:
            pictures, side = self._open_model(index, folder)
        reference = Reference(index, request.crop_size or crop_side_for(side), folder, file)
        passes = Passes.on(ranks, request.batch_size)
        judges = Judges(ranks.device, request.weights)
        self.evaluation = Evaluation(
            pictures, request.metrics, reference, judges, passes, request.seed
        )

    def run(self) -> dict[str, Any]:
        request, evaluation = self.request, self.evaluation
        if request.save_pictures:
            saving = _Saving(evaluation.pictures, request.save_pictures)
            self.ranks.on_main(saving.begin)
            evaluation.collectors.append(saving)
        result = evaluation.run(request.data and location_name(request.data)) | self.about
        result["notes"] += self.notes
        for protocol in result["protocols"].values():
            protocol |= {"truncation": request.truncation} if request.truncation != "auto" else {}
            protocol |= {"crop_size": request.crop_size} if request.crop_size else {}
            if request.reference and protocol.get("real"):
                protocol.setdefault("data", request.reference.name)
        if self.ranks.is_main:
            self._keep(result)
            if request.save_pictures:
                saving.finish()
        return result

    def _open_folder(self, path: Path) -> tuple[Captioned, int]:
        if self.request.truncation != "auto":
            raise UserError(f"{path} holds pictures, which have no noise. Leave --truncation out.")
        folder = Folder(path, self.request.samples, self.request.seed)
        self.about = {"model": str(path.resolve()), "content": folder.describe()["content"]}
        sides = folder.sides
        if sides[0] != sides[-1]:
            self.notes.append(f"The pictures differ in size, from {sides[0]} to {sides[-1]} px.")
        if folder.twins:
            self.notes.append(
                f"{folder.twins:,} pictures are named like a second `sample`'s (NAME-2), so the "
                "folder may mix two models or settings."
            )
        if folder.jpegs:
            self.notes.append(
                f"{folder.jpegs:,} of the pictures are JPEGs, whose compression moves the scores. "
                "Score PNGs to compare with a model."
            )
        return folder, median_low(sides)

    def _open_model(self, index: Index | None, folder: Folder | None) -> tuple[Captioned, int]:
        request = self.request
        # Rank 0 chooses, since a live run's best checkpoint can change between two looks.
        stored = self.ranks.on_main(lambda: find_model(request.model))
        if index is None:
            raise UserError("A model draws its pictures from a dataset's captions. Give --data.")
        self.run_of_model = _run_with(stored.folder.resolve())
        if self.run_of_model:
            with suppress(OSError):  # Now, since a live run could delete it before the scores come.
                Checkpoint(stored.folder).keep()
        model, about = Model(stored, self.ranks.device), stored.description
        if request.split == "train":
            self.notes.append("Scored on the train split.")
        else:
            cure = "Give held-out --data, or ask for the train split by name, with --split train."
            for real in (index, folder) if folder else (index,):
                self.notes += check_unseen(model.trained_on, real.photo_ids, cure)
        if not len(model.trained_on):
            self.notes.append("Its training photos are unknown, so a leak cannot be ruled out.")
        truncation = model.truncation(request.truncation)
        self.about = {
            "model": str(stored.folder.resolve()),
            "step": about.step,
            "content": file_hash(stored.weights_file),
            "truncation": truncation,
        }
        samples = request.samples or about.eval_samples
        drawn = Drawn(
            model.generator,
            model.text_encoder,
            index,
            samples,
            request.seed,
            truncation,
            request.cuda_graph,
        )
        return drawn, about.model.generator.side

    def _keep(self, result: dict[str, Any]) -> None:
        if run := self.run_of_model:
            try:
                record_evaluation(run, result)
                refresh(run)
            except OSError as error:  # It may be a colleague's run.
                say(f"The result could not be kept in {run.path}: {error.strerror}.")
        if self.request.save_statistics:
            (statistics,) = self.evaluation.statistics.values()
            with output(self.request.save_statistics) as file:
                statistics.write(file)


class _Saving:
    """Writes each picture as a PNG, with its caption beside it."""

    def __init__(self, pictures: Captioned, folder: Path) -> None:
        self.pictures, self.out = pictures, folder.resolve()
        # Every rank knows this name, and an interrupted try does not stand in the next one's way.
        self.folder = self.out.with_name(f".{self.out.name}{PARTIAL}")

    def begin(self) -> None:
        remove(self.folder)
        self.folder.mkdir(parents=True)

    def finish(self) -> None:
        self.folder.replace(self.out)

    def add(self, seen: Seen) -> None:
        for row, image in zip(seen.rows, seen.images, strict=True):
            Image.fromarray(to_bytes(image).cpu().numpy()).save(self.folder / f"{row:07d}.png")
            one_line = " ".join(self.pictures.caption(row).split())
            (self.folder / f"{row:07d}.txt").write_text(one_line + "\n", encoding="utf-8")


def _run_with(model: Path) -> RunFolder | None:
    run = RunFolder(model.parent.parent)
    return run if run.exists() and Checkpoint(model) in run.checkpoints() else None


def _check_outputs(request: EvaluationRequest) -> None:
    frechet = set(request.metrics) & set(FRECHET_METRICS)
    if request.save_statistics and len(frechet) != 1:
        raise UserError(
            f"--save-statistics writes one protocol's. Give one of {', '.join(FRECHET_METRICS)}."
        )
    if request.reference and not request.reference.is_dir() and not frechet:
        raise UserError(f"None of --metrics reads {request.reference}. Add its metric.")
    if request.save_statistics:
        check_new(request.save_statistics)
    if request.save_pictures:
        check_new(request.save_pictures, folder=True)
    if (request.samples or 0) > MOST_SAMPLES:
        raise UserError(f"--samples is past the limit of {MOST_SAMPLES:,}. The papers use 30,000.")
