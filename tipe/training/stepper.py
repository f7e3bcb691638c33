"""One update: forward, backward, the sum over ranks, clipping, and the optimiser."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tipe.engine import machine
from tipe.engine.plan import Job, Plan, Stage
from tipe.errors import DivergedError
from tipe.model import Model
from tipe.model.head import scores_of
from tipe.ops.tape import PIECES, Tape
from tipe.support import memory
from tipe.training.profile import Profile
from tipe.training.ranks import Ranks
from tipe.training.state import Settings


@dataclass(frozen=True)
class Outcome:
    """Of a whole batch, before the update."""

    loss: float
    hits: float
    signal: int  # that some rank has been sent, or 0


class Stepper:
    """Holds the optimiser's `slots`, each laid out like the graph's parameters."""

    def __init__(self, model: Model, settings: Settings, ranks: Ranks, slots: dict[str, np.ndarray] | None) -> None:
        self.engine, self.graph, self.settings, self.ranks = model._engine, model._graph, settings, ranks
        graph, frozen = self.graph, set(settings.frozen)
        live = frozenset(name for name in graph.names("parameter") + graph.names("statistic") if name not in frozen)
        self.job = Job((scores_of(graph, self.engine.shapes, settings.loss),), settings.loss, live)
        self.output_shape = self.engine.shapes[self.job.outputs[0]]
        self.slots = slots or {slot: memory.zeros(graph.ends["parameter"]) for slot in settings.optimizer._slots}
        self.profile: Profile | None = None

        self._stretches: list[slice] = []  # of the parameters that learn, joined where they touch
        for span in [graph.spans[name] for name in graph.names("parameter") if name in live]:
            touches = self._stretches and self._stretches[-1].stop == span.start
            self._stretches.append(slice(self._stretches.pop().start if touches else span.start, span.stop))
        self._pace = np.zeros(3)  # learning rate, gradient scale, step
        self._squares = np.zeros((len(self._stretches), PIECES))
        self._stages: dict[int, tuple[Stage, Stage]] = {}

    def gradients(
        self, inputs: list[np.ndarray], labels: np.ndarray, rows: Sequence[int] | np.ndarray, step: int, signal: int = 0
    ) -> tuple[Outcome, Plan]:
        """Fill the gradient buffer. `labels` and `rows` are the whole batch's; `inputs` are this rank's part."""
        loss, part = self.settings.loss, self.ranks.part(len(labels))
        count, mass, size = part.stop - part.start, loss._mass(labels), math.prod(self.output_shape)
        plan = self.engine.plan(self.job, max(1, count))
        total = hits = 0.0
        if self.profile:
            self.profile.watch(plan, *self._update_stages())
        if count:
            plan.tape.clock[:] = self.settings.seed, step, part.start
            plan.scale[0] = 1 / mass
            if self.settings.augment:
                inputs = [self.settings.augment._apply(inputs[0], plan.tape.clock, rows[part]), *inputs[1:]]
            plan.run([*inputs, loss._targets(labels[part], size)], rows[part])
            total = float(np.add.reduce(plan.losses, dtype=np.float64))
            hits = loss._hits(plan.outputs[0].reshape(count, size), labels[part])
        if self.ranks.size > 1:
            total, hits, signal = self._sum_over_ranks(count / len(labels), total, hits, signal)
        return Outcome(total / mass, hits, signal), plan

    def _sum_over_ranks(self, share: float, total: float, hits: float, signal: int) -> tuple[float, float, int]:
        """One all-reduce carries the gradients, BatchNorm's batch statistics and the totals."""
        flat, ends = self.engine.gradients, self.graph.ends
        if not share:
            flat[:] = 0
        flat[ends["parameter"] : ends["statistic"]] *= share
        totals = flat[ends["statistic"] :]
        totals[:4] = total, hits, signal, bool(signal)
        self.ranks.sum(flat)
        return float(totals[0]), float(totals[1]), round(totals[2] / max(1, totals[3]))

    def update(self, outcome: Outcome, plan: Plan, step: int, lr: float) -> None:
        """Apply the gradients as update number `step`, from 0, unless the run has diverged."""
        measure, descend = self._update_stages()
        measure.run()
        norm = math.sqrt(self._squares.sum()) if self.settings.clip_norm else 0
        if not math.isfinite(outcome.loss + norm):
            raise diverged("the loss" if not math.isfinite(outcome.loss) else "the gradient", step + 1, lr)
        self._pace[:] = lr, min(1, (self.settings.clip_norm or 1) / (norm + 1e-6)), step + 1
        descend.run()
        plan.stages["update"].run()

    def _update_stages(self) -> tuple[Stage, Stage]:
        threads = machine.get_num_threads()
        if threads not in self._stages:
            measure, descend = (Tape(machine.kernels(), 1, threads, training=True) for _ in range(2))
            measure.label, descend.label = ("clipping", "update"), ("optimiser", "update")
            for stretch, sums in zip(self._stretches, self._squares, strict=True):
                w, g = self.graph.values[stretch], self.engine.gradients[stretch]
                if self.settings.clip_norm:
                    measure.call("SumSquares", g=g, sums=sums)
                slots = [self.slots[slot][stretch] for slot in self.settings.optimizer._slots]
                self.settings.optimizer._record(descend, slots, w=w, g=g, pace=self._pace)
            self._stages[threads] = Stage(measure.calls, {}, measure), Stage(descend.calls, {}, descend)
        return self._stages[threads]


def diverged(what: str, step: int, lr: float) -> DivergedError:
    return DivergedError(
        f"{what} became NaN or infinite at step {step}, with a learning rate of {lr:g}. Try a lower rate, "
        "a warm-up or gradient clipping, and check that the inputs are on a scale of about 1"
    )
