"""What the commands print with."""

import json
import math
from typing import Any

import tipe
from tipe.evaluation import TITLES, show
from tipe.support.text import table


def as_json(value: Any) -> str:
    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return list(map(finite, item))
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=2)


def figure_table(rows: list[dict[str, Any]], left: int = 1) -> str:
    headings = [TITLES.get(name, name) for name in rows[0]]
    return table([headings, *([show(*cell) for cell in row.items()] for row in rows)], left)


def uncertainty(result: tipe.Evaluation) -> str:
    name = next(iter(result.metrics))
    low, high = (show(name, float(end)) for end in result.interval)
    return f"The true {TITLES.get(name, name)} is likely between {low} and {high} (95% interval)."
