"""Axes for the line charts that `parts.html` draws."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

Points = Sequence[Sequence[float]]


@dataclass(frozen=True)
class Axis:
    name: str
    ticks: list[float]
    shares: bool

    @classmethod
    def over(cls, name: str, values: Sequence[float], *, shares: bool = False) -> Self:
        """Round ticks that span the values."""
        low, high = min(values), max(values)
        if high - low < 1e-6:
            low = high - (0.04 if shares else 1)
        power = 10 ** math.floor(math.log10((high - low) / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= (high - low) / 5 - 1e-9)
        numbers = range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)
        return cls(name, [number * step for number in numbers], shares)

    def place(self, value: float) -> float:
        """From 0 to 1."""
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])

    def label(self, tick: float) -> str:
        return f"{round(100 * tick, 6):g}%" if self.shares else f"{round(tick, 6):,g}"


@dataclass(frozen=True)
class Chart:
    """A mark is (x, y, radius, label)."""

    x: Axis
    y: Axis
    lines: Mapping[str, Points]
    marks: Sequence[tuple[float, float, float, str]] = ()
    diagonal: bool = False
