"""`Stepper`: one step of training, from a batch's forward and backward pass to the update.

Its subclasses, in `supervised.py` and `objective.py`, say which graph a batch runs through.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tipe.checkpoint import Contents
from tipe.engine import Engine, PlanCache
from tipe.engine.plan import Plan
from tipe.errors import ArgumentError, check_float
from tipe.support import memory
from tipe.support.native import Clock
from tipe.support.terminal import note
from tipe.training.divergence import diverged, first_non_finite_gradient, first_non_finite_layer
from tipe.training.passes import Pass
from tipe.training.profile import Profile
from tipe.training.ranks import Ranks
from tipe.training.schedule import Schedule
from tipe.training.state import Progress, Settings
from tipe.training.updater import Updater


class UserFunctions(NamedTuple):
    """The user's own `augment` and `schedule` functions, if any, of which the settings hold only the names."""

    augment: Callable[..., Any] | None = None
    schedule: Callable[[float], float] | None = None


@dataclass(frozen=True)
class Outcome:
    """The result of a whole batch, before any update.

    Attributes:
        loss: Its mean loss.
        sums: The sums of its samples' other metrics, such as "accuracy", by name.
        mass: Its number of samples, or their total weight.
        norm: The length of its gradient.
        signal: The number of a stop signal, such as SIGINT, that some MPI rank was sent; or 0.
    """

    loss: float
    sums: dict[str, float]
    mass: float
    norm: float
    signal: int


class Stepper:
    """Computes gradients and applies them.

    Args:
        cache: The plans, and the gradient buffer.
        settings: The optimiser and all else that decides a step.
        ranks: The MPI processes that share each batch, or only this one.
        slots: The state arrays by name, such as Adam's moments. None starts from zeros.
        functions: The user's own functions.
        profile: Collects the time of each kernel, if that is wanted.

    Attributes:
        graph: The graph of the weights that are trained.
        live: The parameters and statistics that a step changes. A subclass sets it.
        tracked: The tensors whose state a checkpoint keeps. A subclass sets it.
    """

    live: frozenset[str]
    tracked: frozenset[str]

    def __init__(
        self,
        cache: PlanCache,
        settings: Settings,
        ranks: Ranks,
        slots: dict[str, np.ndarray] | None,
        functions: UserFunctions,
        profile: Profile | None,
    ) -> None:
        """Keep the arguments, which the class's docstring describes, and allocate any state that is not given."""
        self.cache = cache
        self.graph = cache.layout
        self.settings = settings
        self.ranks = ranks
        self.functions = functions
        self.profile = profile
        self.slots = slots or {slot: memory.zeros(self.graph.ends["parameter"]) for slot in settings.slots}
        self._updaters: dict[frozenset[str], Updater] = {}  # by the tensors that get a gradient

    def make_pass(self, batch: Any, rows: np.ndarray, clock: Clock) -> Pass:
        """Return what this rank is to run for a batch, whose samples over all ranks are numbered `rows`.

        `clock` seeds any augmentation. A rank whose share is empty gets a pass of no samples.
        """
        raise NotImplementedError

    def sums_of(self, work: Pass, plan: Plan) -> dict[str, float]:
        """Return the sum of each metric but the loss over the samples of a pass, which `plan` has just run."""
        raise NotImplementedError

    @property
    def updater(self) -> Updater:
        """The object that applies the gradients of the `live` tensors."""
        if self.live not in self._updaters:
            self._updaters[self.live] = Updater(self.cache, self.settings, self.slots, self.live, self.tracked)
        return self._updaters[self.live]

    def learning_rate(self, step: int, steps: int) -> float:
        """Return the learning rate for one `step`, counted from 0, of a run that has so many `steps`."""
        settings = self.settings
        if step >= steps:
            raise ArgumentError(f"the schedule's {steps:,} steps are done; give the trainer a larger total_steps")
        if isinstance(settings.schedule, Schedule):
            return settings.optimizer.lr * settings.schedule.factor(step, steps)
        assert self.functions.schedule
        return settings.optimizer.lr * check_float("the schedule's factor", self.functions.schedule(step / steps))

    def warn_of_lone_values(self, engine: Engine) -> None:
        """Warn if a batch of one sample leaves a BatchNorm that is trained with one value for each channel."""
        for node in engine.graph.nodes:
            # `inputs[3]` is the running mean; if it is frozen, the batch's own is not used.
            pixels = math.prod(engine.shapes[node.outputs[0]][1:])
            if node.op == "BatchNorm" and node.inputs[3] in self.live and pixels == 1:
                note(
                    f"BatchNorm {node.name!r} gets one value for each channel from a batch of 1, so it cannot "
                    "normalise or learn its statistics; use a larger batch, or leave the layer out"
                )
                return

    def step(self, batch: Any, rows: np.ndarray, progress: Progress, learning_rate: float, signal: int = 0) -> Outcome:
        """Train on one batch, and count it in `progress`. With accumulation, only some batches make an update.

        If anything is not finite, a DivergedError is raised and nothing changes. The arguments are `backpropagate`'s.
        """
        with self.cache.lock:
            outcome, engine = self.backpropagate(batch, rows, progress, learning_rate, signal)
            if self.settings.accumulate == 1:
                self.update(outcome.norm, progress, learning_rate)
            else:
                progress.accumulated_batches += 1
                progress.accumulated_mass += outcome.mass
                self.updater.accumulate(outcome.mass / progress.accumulated_mass)
                if progress.accumulated_batches >= self.settings.accumulate:
                    self.apply_accumulated(progress, learning_rate)
            engine.keep_prepared()
        return outcome

    def apply_accumulated(self, progress: Progress, learning_rate: float) -> None:
        """Make an update from the gradients that have been accumulated, if there are any."""
        if progress.accumulated_batches:
            with self.cache.lock:
                self.updater.take_accumulated()
                self.update(self.updater.gradient_norm(), progress, learning_rate)
            progress.accumulated_batches = 0
            progress.accumulated_mass = 0.0

    def update(self, norm: float, progress: Progress, learning_rate: float) -> None:
        """Apply the gradient buffer, whose length is `norm`, and count the update in `progress`."""
        self.updater.descend(norm, progress.step, learning_rate)
        progress.step += 1

    def backpropagate(
        self, batch: Any, rows: np.ndarray, progress: Progress, learning_rate: float, signal: int = 0
    ) -> tuple[Outcome, Engine]:
        """Fill the gradient buffer from a batch, and update BatchNorm's running statistics. The caller holds the lock.

        Args:
            batch: What `make_pass` takes.
            rows: The numbers of the whole batch's samples, over all the ranks.
            progress: Its count of passes seeds dropout, noise and augmentation, and is advanced.
            learning_rate: For the message of a DivergedError.
            signal: The number of a stop signal, such as SIGINT, that this process was sent, or 0. All ranks are told.

        Returns:
            The batch's outcome, and the engine that ran it.
        """
        share = self.ranks.part(len(rows))
        # Random draws depend on the seed, the pass and a sample's place in the whole batch, and not on its rank.
        clock = Clock()
        clock.seed = self.settings.seed
        clock.step = progress.passes
        clock.first_sample = share.start
        work = self.make_pass(batch, rows, clock)
        if self.ranks.size > 1:
            refuse_batch_wide_layers(work.engine)
        if not progress.passes and len(rows) <= self.ranks.size:
            self.warn_of_lone_values(work.engine)
        # A plan is the compiled pass. A rank without samples needs one too, for its updates of the statistics.
        plan = work.plan(work.job)
        if self.profile:
            self.profile.watch(plan, *self.updater.usual_stages())
        total_loss = 0.0
        if work.count:
            plan.scale[0] = 1 / work.mass  # which makes the gradient that of the whole batch's mean loss
            plan.run(work.arrays, rows[share])
            total_loss = float(np.add.reduce(plan.losses, dtype=np.float64))
        sums = self.sums_of(work, plan)
        if self.ranks.size > 1:
            total_loss, signal = self._sum_over_ranks(plan, work.count / len(rows), total_loss, sums, signal)

        outcome = Outcome(total_loss / work.mass, sums, work.mass, self.updater.gradient_norm(), signal)
        self._check_finite(outcome, work, plan, progress.step + 1, learning_rate)
        # Only now that the pass is accepted do BatchNorm's running statistics take in the batch's.
        if plan.tape.update:
            self.graph.note_update()
            plan.stages["update"].run()
            work.engine.keep_prepared()
        progress.passes += 1
        return outcome, work.engine

    def _sum_over_ranks(
        self, plan: Plan, share: float, total_loss: float, sums: dict[str, float], signal: int
    ) -> tuple[float, int]:
        """Add up the gradients and, in place, the `sums` over all ranks. Return the total loss, and any rank's signal.

        BatchNorm's batch statistics are averaged, weighted by each rank's `share` of the batch. The gradient buffer has
        room for them and for a few totals, so one all-reduce is enough, unless a BatchNorm is used twice or an
        objective logs many values.
        """
        buffer = self.cache.gradients
        if not share:  # this rank had no samples, so its buffer still holds an earlier step's values
            buffer[:] = 0
        for _, statistic in plan.tape.batch_statistics:
            statistic *= share
            if not np.may_share_memory(statistic, buffer):
                self.ranks.sum(statistic)
        room = buffer[self.graph.ends["statistic"] :]
        values = [total_loss, signal, bool(signal), *sums.values()]
        totals = room[: len(values)] if len(values) <= len(room) else np.zeros(len(values), np.float32)
        totals[:] = values
        self.ranks.sum(buffer)
        if len(values) > len(room):
            self.ranks.sum(totals)
        total_loss, sum_of_signals, signalled_ranks, *metrics = totals.tolist()
        sums.update(zip(list(sums), metrics, strict=True))
        # The mean over the ranks that were sent a signal gives that signal's number back.
        return total_loss, round(sum_of_signals / max(1, signalled_ranks))

    def _check_finite(self, outcome: Outcome, work: Pass, plan: Plan, step: int, learning_rate: float) -> None:
        """Raise a DivergedError, which names the first layer at fault, unless all that a pass gave is finite."""
        statistics = plan.tape.batch_statistics
        if not math.isfinite(outcome.loss):
            raise diverged("the loss", step, learning_rate, first_non_finite_layer(work))
        if not math.isfinite(outcome.norm):
            parameter = first_non_finite_gradient(self.cache, self.live)
            raise diverged("the gradient", step, learning_rate, first_non_finite_layer(work) or parameter)
        if statistics and not np.isfinite(np.concatenate([array for _, array in statistics])).all():
            layer = next(layer for layer, array in statistics if not np.isfinite(array).all())
            raise diverged("BatchNorm's statistics", step, learning_rate, f"the layer {layer!r}")

    def check_weights(self, step: int) -> None:
        """Raise a DivergedError if a trained weight is NaN or infinite, after the update of that `step`."""
        for name in self.graph.learned:
            if name in self.live and not np.isfinite(self.graph.array(name)).all():
                raise diverged("a weight", step, self.settings.optimizer.lr, repr(name))

    def contents(self, progress: Progress) -> Contents:
        """Return all that a checkpoint needs to resume from here. Its arrays are views, so write it under the lock."""
        names = [name for name in self.graph.names("parameter") if name in self.tracked]
        slots = {slot: {name: self.graph.padded(name, flat) for name in names} for slot, flat in self.slots.items()}
        return Contents(self.graph, {"settings": self.settings.to_json(), "progress": vars(progress)}, slots)


def refuse_batch_wide_layers(engine: Engine) -> None:
    """Raise an ArgumentError for a layer that needs the whole batch. A BatchNorm makes do with an MPI rank's share."""
    for node in engine.graph.nodes if engine.batch_wide_layers else ():
        if node.name in engine.batch_wide_layers and node.op != "BatchNorm":
            raise ArgumentError(
                f"{node.name!r} reads the whole batch, of which each MPI rank has only a share; train in one process"
            )
