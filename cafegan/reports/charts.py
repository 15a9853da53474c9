"""Curves laid out for inline SVG. A plotting library would cost the trainer seconds a page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from cafegan.reports.curves import Curve

WIDTH, HEIGHT = 1000, 560
TICKS = 5
OUTLIERS = 0.02
MOST_DOTS = 30


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[float]

    @classmethod
    def over(cls, low: float, high: float, least_step: float = 0) -> Self:
        """From one round number to another."""
        if high - low <= 1e-4 * abs(high) + 1e-30:
            margin = abs(high) / 100 + (abs(high) < 1e-20)
            low, high = low - margin, high + margin
        rough = max((high - low) / TICKS, least_step)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next((n * power for n in (1, 2, 5) if n * power >= rough), 10 * power)
        ticks = [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
        return cls(ticks[0], ticks[-1], ticks)

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Line:
    row: int
    run: str
    curve: Curve


@dataclass(frozen=True)
class Chart:
    title: str
    lines: Sequence[Line]
    x: Axis
    y: Axis
    remarks: Sequence[str]

    @classmethod
    def of(cls, title: str, lines: Sequence[Line], remarks: Sequence[str] = ()) -> Self:
        values = sorted(value for line in lines for _, value in line.curve)
        skipped = int(len(values) * OUTLIERS)
        low, high = values[skipped], values[-1 - skipped]
        # One spike of the gradient penalty would flatten all the rest.
        if values[-1] - values[0] > 4 * (high - low) > 0:
            remarks = [*remarks, f"Cut off: the points span {values[0]:.3g} to {values[-1]:.3g}."]
        else:
            low, high = values[0], values[-1]
        last = max(step for line in lines for step, _ in line.curve)
        return cls(title, lines, Axis.over(0, max(last, 1), 1), Axis.over(low, high), remarks)

    def across(self, step: float) -> int:
        return round(WIDTH * self.x.share(step))

    def down(self, value: float) -> int:
        return round(HEIGHT * (1 - min(max(self.y.share(value), -1), 2)))

    def path(self, line: Line) -> str:
        return "M" + " ".join(self._points(line))

    def dots(self, line: Line) -> str:
        """Marks for a curve so short that it might otherwise not show."""
        few = len(line.curve) <= MOST_DOTS
        return "".join(f"M{point}h0" for point in self._points(line)) if few else ""

    def _points(self, line: Line) -> list[str]:
        return [f"{self.across(step)},{self.down(value)}" for step, value in line.curve]


def tick_label(value: float) -> str:
    for unit, suffix in ((1e6, "M"), (1e3, "k")):
        if unit <= abs(value) < 1000 * unit:
            return f"{value / unit:.6g}{suffix}"
    return f"{value:.6g}"
