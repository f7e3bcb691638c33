"""One update: forward, backward, the sum over ranks, clipping, and the optimiser."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tipe.augment import Augment, Change, Warp, check_images, user_change
from tipe.engine import machine
from tipe.engine.plan import Job, Plan, Stage
from tipe.errors import DivergedError
from tipe.graph import needed_for
from tipe.network import Network
from tipe.ops.loss import Targets
from tipe.ops.tape import PIECES, Tape
from tipe.support import memory
from tipe.support.native import Clock, Pace
from tipe.support.terminal import note
from tipe.support.threads import get_num_threads
from tipe.tasks import task_of
from tipe.tasks.feed import Batch
from tipe.tasks.guess import task_before_reading
from tipe.training.profile import Profile
from tipe.training.ranks import Ranks
from tipe.training.state import Settings

# What the ranks add up beside the gradients, in the line that follows them.
TOTALS = np.dtype([(name, np.float32) for name in ("loss", "hits", "signal", "signalled")])


@dataclass(frozen=True)
class Outcome:
    """Of a whole batch, before the update."""

    loss: float
    hits: float
    signal: int  # that some rank has been sent, or 0


class Stepper:
    """Holds the optimiser's `slots`, each laid out like the graph's parameters."""

    def __init__(
        self,
        network: Network,
        settings: Settings,
        ranks: Ranks,
        slots: dict[str, np.ndarray] | None,
        own_augment: Callable[..., Any] | None,
        profile: Profile | None,
    ) -> None:
        self.engine, self.graph, self.task = network.engine, network.graph, task_of(network)
        self.settings, self.ranks, self.profile = settings, ranks, profile
        graph, loss = self.graph, settings.loss
        # Weights that the loss does not depend on stay as they are, and do not decay.
        self.judged = tuple(loss.outputs(graph, network.shapes).values())
        read = {name for node in needed_for(graph.nodes, self.judged) for name in node.inputs}
        live = self.live = frozenset(read.intersection(graph.learned).difference(settings.frozen))
        self.job = Job(graph.raw_outputs[:1], loss, live, precision=settings.precision)
        self.slots = slots or {slot: memory.zeros(graph.ends["parameter"]) for slot in settings.optimizer.slots}

        target = next(iter(loss.target_shapes(self.task.shape).values()))
        self.change: Change | None = own_augment and user_change(own_augment, target)
        self.moves_targets = own_augment is not None
        if isinstance(augment := settings.augment, Augment):
            move = (task_before_reading(None, loss) or type(self.task))(network).mover(augment)
            layout, self.moves_targets = network.layout, move is not None

            def change(images: np.ndarray, targets: Targets, clock: Clock) -> tuple[np.ndarray, Targets]:
                warp = Warp(augment, clock, layout)
                return warp.images(images), move(targets, warp) if move else targets

            self.change = change

        self._stretches: list[tuple[slice, float]] = []  # of the parameters that learn, each with its rate's factor
        factors = dict(settings.rates)
        for name in [name for name in graph.names("parameter") if name in live]:
            span, factor = graph.spans[name], factors.get(name, 1)
            if self._stretches and (self._stretches[-1][0].stop, self._stretches[-1][1]) == (span.start, factor):
                span = slice(self._stretches.pop()[0].start, span.stop)
            self._stretches.append((span, factor))
        self._pace = Pace()
        self._squares = np.zeros((len(self._stretches), PIECES), np.float32)
        self._stages: dict[int, tuple[Stage, Stage]] = {}

    def check_batch(self, samples: int) -> None:
        """Warn if this rank's usual batch leaves a BatchNorm that should learn with one value for each channel."""
        if samples > 1:
            return
        for node in self.graph.nodes:
            shape = self.engine.shapes[node.outputs[0]]
            if node.op == "BatchNorm" and node.inputs[3] not in self.settings.frozen and math.prod(shape[1:]) == 1:
                note(
                    f"BatchNorm {node.name!r} gets one value for each channel from a batch of 1, so it cannot "
                    "normalise or learn its statistics; use a larger batch, or leave the layer out"
                )
                return

    def gradients(self, batch: Batch, rows: np.ndarray, step: int, signal: int = 0) -> tuple[Outcome, Plan]:
        """Fill the gradient buffer. `rows` number the samples of all the ranks together."""
        (inputs, targets, mass, given), part = batch, self.ranks.part(len(rows))
        count = part.stop - part.start
        job, change = (replace(self.job, inputs=given), None) if given else (self.job, self.change)
        # Even a rank without samples prepares, or its next validation would find the old weights still folded.
        plan = self.engine.prepare(self.engine.plan(job, max(1, count)))
        total = hits = 0.0
        if self.profile:
            self.profile.watch(plan, *self._update_stages())
        if count:
            clock = plan.tape.clock
            clock.seed, clock.step, clock.first_sample = self.settings.seed, step, part.start
            plan.scale[0] = 1 / mass
            if change:
                check_images(inputs[0], rows[part])
                images, targets = change(inputs[0], targets, clock)
                inputs = [images, *inputs[1:]]
            plan.run([*inputs, *targets.values()], rows[part])
            total = float(np.add.reduce(plan.losses, dtype=np.float64))
            hits = self.task.hits(plan.outputs[0].reshape(count, -1), targets)
        if self.ranks.size > 1:
            total, hits, signal = self._sum_over_ranks(count / len(rows), total, hits, signal)
        return Outcome(total / mass, hits, signal), plan

    def _sum_over_ranks(self, share: float, total: float, hits: float, signal: int) -> tuple[float, float, int]:
        """One all-reduce carries the gradients, BatchNorm's batch statistics and the totals."""
        flat, ends = self.engine.gradients, self.graph.ends
        if not share:
            flat[:] = 0
        flat[ends["parameter"] : ends["statistic"]] *= share
        totals = flat[ends["statistic"] :].view(TOTALS)
        totals[0] = total, hits, signal, bool(signal)
        self.ranks.sum(flat)
        total, hits, signals, signalled = totals[0].tolist()
        return total, hits, round(signals / max(1, signalled))

    def update(self, outcome: Outcome, plan: Plan, step: int, lr: float) -> None:
        """Apply the gradients as update number `step`, from 0. If anything is not finite, nothing changes."""
        measure, descend = self._update_stages()
        measure.run()
        norm, ends = math.sqrt(np.add.reduce(self._squares, None, np.float64)), self.graph.ends
        if not math.isfinite(outcome.loss + norm):
            raise diverged("the loss" if not math.isfinite(outcome.loss) else "the gradient", step + 1, lr)
        if plan.tape.update and not np.isfinite(self.engine.gradients[ends["parameter"] : ends["statistic"]]).all():
            raise diverged("BatchNorm's statistics", step + 1, lr)
        pace, limit = self._pace, self.settings.clip_norm
        pace.rate, pace.gradient_scale, pace.step = lr, min(1, limit / (norm + 1e-6)) if limit else 1, step + 1
        self.engine.note_update()
        descend.run()
        plan.stages["update"].run()

    def _update_stages(self) -> tuple[Stage, Stage]:
        threads = get_num_threads()
        if threads not in self._stages:
            measure, descend = (Tape(machine.kernels(), 1, threads, training=True) for _ in range(2))
            measure.label, descend.label = ("gradient norm", "update"), ("optimiser", "update")
            for (stretch, factor), sums in zip(self._stretches, self._squares, strict=True):
                w, g = self.graph.values[stretch], self.engine.gradients[stretch]
                measure.call("SumSquares", g=g, sums=sums)
                slots = [self.slots[slot][stretch] for slot in self.settings.optimizer.slots]
                self.settings.optimizer.record(descend, slots, w=w, g=g, pace=self._pace, factor=factor)
            self._stages[threads] = Stage(measure.calls, {}, measure), Stage(descend.calls, {}, descend)
        return self._stages[threads]


def diverged(what: str, step: int, lr: float) -> DivergedError:
    return DivergedError(
        f"{what} became NaN or infinite at step {step}, with a learning rate of {lr:g}. Try a lower rate, "
        "a warm-up or gradient clipping, and check that the inputs are on a scale of about 1"
    )
