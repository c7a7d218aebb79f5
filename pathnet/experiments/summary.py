"""Means over seeds, as tables and curves."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pathnet.experiments.runner import Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def groups(rows: Iterable[Row], *names: str) -> dict[tuple[Any, ...], list[Row]]:
    found: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        found.setdefault(tuple(row[name] for name in names), []).append(row)
    return dict(sorted(found.items()))


def mean(rows: Sequence[Row], name: str) -> float:
    return float(np.mean([row[name] for row in rows]))


def spread(rows: Sequence[Row], name: str) -> float:
    return float(np.std([row[name] for row in rows], ddof=1)) if len(rows) > 1 else 0.0


def cell(rows: Sequence[Row], name: str, form: str = ".3g") -> str:
    """The mean, and with several seeds the standard deviation."""
    deviation = spread(rows, name)
    return f"{mean(rows, name):{form}}" + (
        f" ± {float(f'{deviation:.2g}'):g}" if len(rows) > 1 else ""
    )


def slope(rows: Sequence[Row], across: str, name: str) -> float:
    """Of the mean against `across`, on logarithmic axes."""
    points = [(size, mean(group, name)) for (size,), group in groups(rows, across).items()]
    sizes, means = np.log(points).T
    return float(np.polyfit(sizes, means, 1)[0]) if len(points) > 1 else math.nan


def markdown(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    def text(value: object) -> str:
        return f"{value:.10g}" if isinstance(value, float) else str(value)

    table = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(map(text, line))} |" for line in table)


def curve(axes: "Axes", rows: Sequence[Row], across: str, name: str, **style: Any) -> None:
    points = [(size, mean(g, name), spread(g, name)) for (size,), g in groups(rows, across).items()]
    axes.errorbar(
        *zip(*points, strict=True), **{"marker": "o", "markersize": 4, "capsize": 2, **style}
    )
    axes.grid(alpha=0.3)
