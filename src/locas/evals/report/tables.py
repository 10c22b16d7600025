"""Tables of text cells, which the terminal and the report page both show."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

Result = dict[str, Any]  # an eval's JSON document

INTERVALS_NOTE = "Brackets hold 95% paired bootstrap intervals."


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""

    @classmethod
    def of_methods(
        cls, title: str, rows: list[Result], columns: dict[str, Callable[[Result], str]], note: str
    ) -> "Table":
        """One line for each of a result's rows: its method, then a cell for each of `columns`."""
        cells = [[row["method"], *(cell(row) for cell in columns.values())] for row in rows]
        return cls(title, ["Method", *columns], cells, note)


def heading(result: Result) -> str:
    """One line with the model, dtype, window and hardware."""
    config = result.get("config", result)  # bench has its settings at the top level
    window = figure(config.get("window"), ",")
    parts = [
        result["model"],
        config.get("dtype"),
        window and f"window {window}",
        result["hardware"],
    ]
    return ", ".join(filter(None, parts))


def without_empty_columns(tables: Iterable[Table]) -> list[Table]:
    kept = []
    for table in tables:
        used = [n for n in range(len(table.header)) if any(row[n] for row in table.rows)]
        header, *rows = ([row[n] for n in used] for row in (table.header, *table.rows))
        kept.append(Table(table.title, header, rows, table.note))
    return kept


def figure(value: float | None, style: str, unit: str = "") -> str:
    """Format a number for a cell. None gives an empty cell."""
    return "" if value is None else f"{value:{style}}{unit}"


def ranged(summary: dict[str, float] | None, style: str, unit: str = "") -> str:
    """Format a `metrics.median_range` as `median [low, high]`, or one measurement alone."""
    if summary is None:
        return ""
    median, low, high = (f"{summary[key]:{style}}" for key in ("median", "low", "high"))
    return median + unit + (f" [{low}, {high}]" if summary["low"] < summary["high"] else "")


def interval(difference: dict[str, Any] | None, digits: int) -> str:
    """Format a `metrics.Difference` as `+mean [low, high]`."""
    if difference is None:
        return ""
    mean = f"{difference['mean']:+.{digits}f}"
    if difference["low"] is None:
        return mean
    return f"{mean} [{difference['low']:.{digits}f}, {difference['high']:.{digits}f}]"
