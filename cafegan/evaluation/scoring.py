"""Each metric as what it collects from the one pass over the pictures, and what it then does."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cafegan.config.metrics import FRECHET_METRICS, METRICS
from cafegan.data.order import Stream, chance
from cafegan.devices import tensor_float32
from cafegan.errors import UserError
from cafegan.evaluation.judges import Judges
from cafegan.evaluation.passes import Collector, Passes, Rows, Seen, Sums
from cafegan.evaluation.pictures import Captioned, Crops, Drawn, Embedded, Repeats
from cafegan.evaluation.reference import Reference
from cafegan.evaluation.statistics import Statistics
from cafegan.metrics import alignment, sets
from cafegan.metrics.features import FeatureNetwork
from cafegan.metrics.frechet import frechet_distance


class Plan(NamedTuple):
    """Making one checks a metric's inputs and loads its network, before any long work."""

    protocol: dict[str, Any]
    result: Callable[[], float | None]
    """Called on every rank after the pass. None if the pictures give no figure."""


class Evaluation:
    """One scoring of one set of pictures. Every rank makes one, and all get the same result."""

    def __init__(
        self,
        pictures: Captioned,
        metrics: Sequence[str],
        reference: Reference,
        judges: Judges,
        passes: Passes,
        seed: int,
    ) -> None:
        self.pictures, self.reference, self.judges = pictures, reference, judges
        self.passes, self.ranks, self.seed = passes, passes.ranks, seed
        self.collectors: list[Collector] = []
        self.statistics: dict[str, Statistics] = {}
        """The real side of each Fréchet metric, once it is measured."""
        self._notes: list[str] = []
        self._features = cache(self._collect_features)
        planners = dict.fromkeys(FRECHET_METRICS, self._frechet) | {
            "kid": self._kid,
            "precision": self._coverage,
            "recall": self._coverage,
            "clipsim": self._clipsim,
            "clipsim-galip": self._clipsim,
            "clipsim-shuffled": self._clipsim,
            "r-precision": self._r_precision,
            "lpips": self._lpips,
            "diversity": self._diversity,
        }
        self._plans = {name: planners[name](name) for name in dict.fromkeys(metrics)}

    @torch.no_grad()
    @tensor_float32(False)
    def run(self, data: str | None = None) -> dict[str, Any]:
        """`data` names the dataset, for the people who read the result."""
        self.passes.run(self.pictures, self.collectors, "Scoring")
        # The real features that other metrics keep also give the Fréchet metrics' moments.
        order = sorted(self._plans, key=lambda name: name in FRECHET_METRICS)
        results = {name: self._plans[name].result() for name in order}
        scored = [name for name in self._plans if results[name] is not None]
        samples = len(self.pictures)
        for usual in sorted({METRICS[name].usual_samples for name in scored}, reverse=True):
            if samples < usual:
                names = ", ".join(name for name in scored if METRICS[name].usual_samples == usual)
                self._notes.append(
                    f"Not comparable with published figures, which use {usual:,} samples: {names}."
                )
        sampling = {"samples": samples, "seed": self.seed}
        for name in scored:
            protocol, own = self._plans[name].protocol, METRICS[name].replaceable
            protocol |= self._sources(protocol.get("real") or {}, data)
            if source := self.judges.weights.get(own or ""):
                protocol["weights"] = Path(source).name
        return {
            "metrics": {name: results[name] for name in scored},
            "samples": samples,
            "protocols": {name: self._plans[name].protocol | sampling for name in scored},
            "notes": self._notes,
        }

    def _sources(self, real: dict[str, Any], data: str | None) -> dict[str, Any]:
        """With a reference from elsewhere, the captions' split changes the score too."""
        if (index := self.reference.index) is None:
            return {}
        if real.get("content") == index.split.fingerprint:
            return {"data": data} if data else {}
        if not isinstance(self.pictures, Drawn):
            return {}
        split = index.split
        return {"captions": split.fingerprint, "captions_of": f"{data}'s {split.name} split"}

    def _frechet(self, name: str) -> Plan:
        network, samples = self.judges.of(name), len(self.pictures)
        self.reference.check_file(name, network)
        if not self.reference.file:
            self.reference.photos(name, samples)
        self.collectors.append(sums := Sums(network, self.ranks.device))
        protocol: dict[str, Any] = {"network": network.identity}

        def result() -> float | None:
            ours = sums.moments.gaussian(self.ranks.sum)
            real = self.reference.statistics(name, network, samples, self.passes)
            self.statistics[name], protocol["real"] = real, real.real
            if name == "fid-galip" and real.network:
                self._notes.append("fid-galip only approximates the papers' own statistics.")
            if name == "object-fid":
                self._notes.append(f"The detector found {ours.rows:,} objects in the pictures.")
            if ours.rows < 2:
                return None
            return self.ranks.on_main(lambda: frechet_distance(real.gaussian, ours))

        return Plan(protocol, result)

    def _kid(self, name: str) -> Plan:
        network = self.judges.of(name)
        real, ours = self.reference.photos(name, 1), self._features(network)
        size = min(sets.KID_SUBSET_SIZE, len(real), len(self.pictures))

        def result() -> float:
            sides = ours(), self.reference.features(name, network, self.passes)
            return self.ranks.on_main(lambda: sets.kernel_distance(*sides, self.seed))

        return Plan({"network": network.identity, "real": real.describe(), "subset": size}, result)

    def _coverage(self, name: str) -> Plan:
        network, real = self.judges.of(name), self.reference.photos(name, 1)
        if min(len(real), len(self.pictures)) <= sets.NEIGHBOURS:
            raise UserError(f"{name} needs more than {sets.NEIGHBOURS} pictures on each side.")
        self._features(network)
        how = {"network": network.identity, "real": real.describe(), "neighbours": sets.NEIGHBOURS}
        return Plan(how, lambda: self._precision_and_recall[name == "recall"])

    @cached_property
    def _precision_and_recall(self) -> tuple[float, float]:
        network = self.judges.of("recall")
        sides = self._features(network)(), self.reference.features("recall", network, self.passes)
        return self.ranks.on_main(lambda: sets.precision_and_recall(*sides))

    def _clipsim(self, name: str) -> Plan:
        network = self.judges.of(name)
        texts, images = self._texts, self._features(network)
        rows = self._rivals[:, 0] if name == "clipsim-shuffled" else slice(None)
        return Plan(
            self._with_captions(network), lambda: alignment.mean_cosine(images(), texts()[rows])
        )

    def _r_precision(self, name: str) -> Plan:
        texts, images, rivals = self._texts, self._features(self.judges.clip), self._rivals
        return Plan(
            self._with_captions(self.judges.clip) | {"distractors": alignment.DISTRACTORS},
            lambda: alignment.r_precision(images(), texts(), rivals, self._wordings),
        )

    def _lpips(self, name: str) -> Plan:
        if (index := self.reference.index) is None:
            raise UserError("lpips compares each picture with its caption's photo. Give --data.")
        samples = [self.pictures.photo(row, index) for row in range(len(self.pictures))]
        network, crops = self.judges.lpips, Crops(index, self.reference.crop_size)

        def distances(seen: Seen) -> Tensor:
            pairs = zip(seen.images, crops.images([samples[row] for row in seen.rows]), strict=True)
            each = [network(ours, real.to(ours.device)) for ours, real in pairs]
            return torch.stack(each)[:, None]

        values = self._collect(1, distances)
        protocol = {"network": network.identity, "real": crops.describe()}
        return Plan(protocol, lambda: float(values().double().mean()))

    def _diversity(self, name: str) -> Plan:
        repeats = Repeats(self.pictures) if isinstance(self.pictures, Drawn) else None
        groups = torch.cat([self._wordings, self._wordings[: len(repeats or ())]])
        if groups.bincount().max() < 2:
            raise UserError("diversity needs two or more pictures of one caption. Add some.")
        network = self.judges.of(name)
        features = self._features(network)

        def result() -> float:
            again = Rows(len(repeats or ()), network.width, lambda seen: seen.features(network))
            if repeats:
                self.passes.run(repeats, [again], "Drawing captions again")
            return sets.diversity(torch.cat([features(), self.ranks.sum(again.values)]), groups)

        return Plan(self._with_captions(network), result)

    def _with_captions(self, network: FeatureNetwork) -> dict[str, Any]:
        real = None
        if isinstance(self.pictures, Drawn):
            split = self.pictures.index.split
            real = {"split": split.name, "content": split.fingerprint}
        return {"network": network.identity, "real": real}

    def _collect(self, width: int, measure: Callable[[Seen], Tensor]) -> Callable[[], Tensor]:
        """Have the pass measure each picture, and give a function that gathers all ranks' rows."""
        self.collectors.append(rows := Rows(len(self.pictures), width, measure))
        return cache(lambda: self.ranks.sum(rows.values))

    def _collect_features(self, network: FeatureNetwork) -> Callable[[], Tensor]:
        return self._collect(network.width, lambda seen: seen.features(network))

    @cached_property
    def _texts(self) -> Callable[[], Tensor]:
        self._wordings  # noqa: B018  A missing caption is found now, and not hours in.
        embedded = Embedded(self.pictures, self.judges.clip_text)
        drawn = self.pictures
        if isinstance(drawn, Drawn) and drawn.text.encoder.identity == embedded.encoder.identity:
            embedded = drawn.text
        return self._collect(self.judges.clip.width, lambda seen: embedded(seen.rows))

    @cached_property
    def _wordings(self) -> Tensor:
        return _numbered(map(self.pictures.caption, range(len(self.pictures))))

    @cached_property
    def _rivals(self) -> Tensor:
        kinds = _numbered(map(self.pictures.kind, range(len(self.pictures))))
        groups = kinds if kinds.any() else self._wordings
        if not groups.any():
            raise UserError("Every picture has the same caption, so there are no others to try.")
        drawing = chance(Stream.DISTRACTORS, self.seed)
        return torch.from_numpy(alignment.distractors(groups.numpy(), drawing))


def _numbered(things: Iterable[Hashable]) -> Tensor:
    """Equal things get equal numbers, from 0."""
    numbers: dict[Hashable, int] = {}
    return torch.tensor([numbers.setdefault(thing, len(numbers)) for thing in things])
