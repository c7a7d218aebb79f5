"""Result tables, as CSV files. The benchmarks and the experiments both keep theirs here."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pathnet.io.files import write_atomically

if TYPE_CHECKING:
    from pandas import DataFrame

Row = dict[str, Any]


def parse(text: str) -> float | str:
    """Return a cell as a number, or as it is if it holds none."""
    try:
        return float(text)
    except ValueError:
        return text


def rounded(row: Row, digits: int) -> Row:
    """Return the row with each float as text of this many significant digits."""
    return {name: f"{v:.{digits}g}" if isinstance(v, float) else v for name, v in row.items()}


def write(path: Path, rows: Sequence[Row], digits: int = 10) -> None:
    """Write rows atomically, with floats rounded to `digits`. A row may lack some columns."""
    text = io.StringIO()
    writer = csv.DictWriter(text, {name: 0 for row in rows for name in row}, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rounded(row, digits) for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text.getvalue().encode())


def read(path: Path) -> list[Row]:
    """Read the rows. One that was cut short is refused, where pandas would fill it in."""
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    if any(None in row or None in row.values() for row in rows):
        raise ValueError(f"{path} is damaged: its rows differ in length; mend or delete it")
    return [{name: parse(text) for name, text in row.items()} for row in rows]


def frame(path: Path) -> "DataFrame":
    """Read the table as a data frame. pandas comes with the `plot` extra."""
    import pandas

    return pandas.read_csv(path)
