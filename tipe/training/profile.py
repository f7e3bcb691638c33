"""Measures where the time of training steps goes, by layer and by pass.

A `Plan` is the compiled work of a step for one batch size. It has `Stage`s, each a list of groups of kernel calls, and
a group is what gets timed. A group may be a "chain": the calls of several layers, which run as one.
"""

from collections import Counter, defaultdict

import numpy as np

from tipe.engine.plan import Plan, Stage
from tipe.support.text import table

Label = tuple[str, str]  # a layer's name, and a pass such as "forward" or "update"
TOTAL: Label = ("total", "")


class Profile:
    """A running total of every kernel's time over the steps that it watches. Print it for a table by layer and pass."""

    def __init__(self) -> None:
        """Start with no steps timed. `watch` adds each one."""
        # A plan is the compiled passes for one batch size. This counts the samples that each has run.
        self._samples_by_plan: Counter[Plan] = Counter()
        self._seconds_by_stage: dict[Stage, np.ndarray] = {}  # the seconds of each group of kernels in a stage
        self._steps = 0

    def watch(self, plan: Plan, *others: Stage) -> None:
        """Count one training step, and turn timing on for the stages that it is about to run.

        A stage is a list of kernels that run together. Its `groups` are the units that are timed.

        Args:
            plan: The step's forward and backward passes.
            *others: Its stages that are not in the plan, such as the optimiser's update.
        """
        self._steps += 1
        self._samples_by_plan[plan] += plan.samples
        for stage in [*plan.stages.values(), *others]:
            if stage not in self._seconds_by_stage:
                seconds = np.zeros(len(stage.groups))
                stage.seconds = seconds  # the stage adds to this array whenever it runs
                self._seconds_by_stage[stage] = seconds

    def _row_labels(self) -> dict[Label, Label]:
        """Return the table row that each kernel call's time goes to. Calls and rows are both labelled (layer, pass).

        Calls that run interleaved as one group are timed together, so their layers share a row, such as "conv1 +
        pool1". A smaller last batch may have run them apart, so the longest group that has a layer decides its row.
        """
        labels_by_group = []
        for stage in self._seconds_by_stage:
            for group in stage.groups:
                labels_by_group.append(list(dict.fromkeys(call.label for call in group)))
        row_labels: dict[Label, Label] = {}
        for labels in sorted(labels_by_group, key=len):
            layer_names = " + ".join(layer for layer, _ in labels)
            _, pass_name = labels[0]
            for label in labels:
                row_labels[label] = (layer_names, pass_name)
        return row_labels

    def __repr__(self) -> str:
        """Return a table of each layer and pass, with its milliseconds per step, share of the time, and GFLOP/s."""
        # A label is (layer, pass). Kernel calls that run interleaved form a group, and are timed only as a whole. So
        # `row_labels` maps the label of every call that was timed to its group's row in the table.
        row_labels = self._row_labels()
        seconds_by_row: dict[Label, float] = defaultdict(float)
        for stage, group_seconds in self._seconds_by_stage.items():
            for group, seconds in zip(stage.groups, group_seconds, strict=True):
                seconds_by_row[row_labels[group[0].label]] += seconds
        flops_by_row: dict[Label, float] = defaultdict(float)
        # A plan is the compiled calls for one batch size. It may count FLOPs under a label that no timed call has.
        for plan, samples in self._samples_by_plan.items():
            for label, flops_per_sample in plan.flops.items():
                flops_by_row[row_labels.get(label, label)] += flops_per_sample * samples

        total_seconds = sum(seconds_by_row.values())
        flops_by_row[TOTAL] = sum(flops_by_row.values())
        if total_seconds:
            seconds_by_row[TOTAL] = total_seconds
        rows = [["layer", "pass", "ms/step", "share", "GFLOP/s"]]
        for label, seconds in seconds_by_row.items():
            flops = flops_by_row[label]
            speed = f"{flops / seconds / 1e9:.0f}" if flops and seconds else ""
            rows.append([*label, f"{1e3 * seconds / self._steps:.3f}", f"{seconds / total_seconds:.1%}", speed])
        return table(rows, left=2)  # the first two columns are aligned left
