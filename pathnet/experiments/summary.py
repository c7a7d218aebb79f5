"""Means over seeds, as tables and curves."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame, Series


def cell(values: "Series", form: str = ".3g") -> str:
    """Format the mean, and with several seeds the standard deviation."""
    deviation = f" ± {float(f'{values.std():.2g}'):g}" if len(values) > 1 else ""
    return f"{values.mean():{form}}{deviation}"


def slope(rows: "DataFrame", across: str, name: str) -> float:
    """Return the slope of the mean of column `name` against column `across`, on log-log axes."""
    means = rows.groupby(across)[name].mean()
    if len(means) < 2:
        return math.nan
    return float(np.polyfit(np.log(means.index), np.log(means), 1)[0])


def markdown(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    def text(value: object) -> str:
        return f"{value:.10g}" if isinstance(value, float) else str(value)

    table = [header, ["---"] * len(header), *lines]
    return "\n".join(f"| {' | '.join(map(text, line))} |" for line in table)


def curve(axes: "Axes", rows: "DataFrame", across: str, name: str, **style: Any) -> None:
    values = rows.groupby(across)[name]
    means, style = values.mean(), {"marker": "o", "markersize": 4, "capsize": 2, **style}
    axes.errorbar(means.index, means, values.std().fillna(0), **style)
    axes.grid(alpha=0.3)
