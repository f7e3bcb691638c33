"""Where the time of training steps goes."""

from collections import Counter, defaultdict

import numpy as np

from tipe.engine.plan import Plan, Stage
from tipe.support.text import table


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

    def __repr__(self) -> str:
        seconds: dict[tuple[str, str], float] = defaultdict(float)
        flops: dict[tuple[str, str], float] = defaultdict(float)
        for stage, times in self._stages.items():
            for group, time in zip(stage.groups, times, strict=True):
                layers = dict.fromkeys(call.label[0] for call in group)  # those of a chain run as one
                seconds[" + ".join(layers), group[0].label[1]] += time
        for plan, samples in self._samples.items():
            for label, count in plan.flops.items():
                flops[label] += count * samples
        total = sum(seconds.values())
        flops["total", ""] = sum(flops.values())
        rows = [["layer", "pass", "ms/step", "share", "GFLOP/s"]]
        for label, time in [*seconds.items(), (("total", ""), total)] if total else []:
            rate = f"{flops[label] / time / 1e9:.0f}" if flops[label] and time else ""
            rows.append([*label, f"{1e3 * time / self._steps:.3f}", f"{time / total:.1%}", rate])
        return table(rows, left=2)
