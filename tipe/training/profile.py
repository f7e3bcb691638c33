"""Where the time of training steps goes."""

from collections import Counter, defaultdict

import numpy as np

from tipe.engine.plan import Plan, Stage
from tipe.support.text import table

Label = tuple[str, str]  # a layer and a pass


class Profile:
    """Adds up every kernel's time, by layer and pass, over the steps that it watches."""

    def __init__(self) -> None:
        self._samples: Counter[Plan] = Counter()
        self._stages: dict[Stage, np.ndarray] = {}
        self._steps = 0

    def watch(self, plan: Plan, *others: Stage) -> None:
        self._steps += 1
        self._samples[plan] += plan.samples
        for stage in [*plan.stages.values(), *others]:
            if stage not in self._stages:
                stage.seconds = self._stages[stage] = np.zeros(len(stage.groups))

    def _rows_of_chains(self) -> dict[Label, Label]:
        """The layers of a chain run as one, so they share a row, even with a last batch too small for the chain."""
        rows: dict[Label, Label] = {}
        groups = [list(dict.fromkeys(call.label for call in group)) for stage in self._stages for group in stage.groups]
        for labels in sorted(groups, key=len):
            rows |= dict.fromkeys(labels, (" + ".join(layer for layer, _ in labels), labels[0][1]))
        return rows

    def __repr__(self) -> str:
        seconds: dict[Label, float] = defaultdict(float)
        flops: dict[Label, float] = defaultdict(float)
        row_of = self._rows_of_chains()
        for stage, times in self._stages.items():
            for group, time in zip(stage.groups, times, strict=True):
                seconds[row_of[group[0].label]] += time
        for plan, samples in self._samples.items():
            for label, count in plan.flops.items():
                flops[row_of.get(label, label)] += count * samples
        total = sum(seconds.values())
        flops["total", ""] = sum(flops.values())
        rows = [["layer", "pass", "ms/step", "share", "GFLOP/s"]]
        if total:
            seconds["total", ""] = total
        for label, time in seconds.items():
            rate = f"{flops[label] / time / 1e9:.0f}" if flops[label] and time else ""
            rows.append([*label, f"{1e3 * time / self._steps:.3f}", f"{time / total:.1%}", rate])
        return table(rows, left=2)
