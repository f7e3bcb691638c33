"""One update: the forward and backward pass, the sum over MPI ranks, clipping, and the optimiser."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tipe.augment import Augment, Change, Warp, check_images, user_change
from tipe.engine import machine
from tipe.engine.plan import Job, Plan, Stage
from tipe.errors import DivergedError
from tipe.graph import Graph, nodes_needed_for
from tipe.network import Network
from tipe.ops.loss import Targets
from tipe.ops.tape import PIECES, Tape
from tipe.support import memory
from tipe.support.native import Clock, Pace
from tipe.support.terminal import note
from tipe.support.threads import get_num_threads
from tipe.tasks import predictor_of
from tipe.tasks.feed import Batch
from tipe.tasks.guess import task_of_targets
from tipe.tasks.objective import TargetMover
from tipe.training.profile import Profile
from tipe.training.ranks import Ranks
from tipe.training.state import Settings

# What the ranks add up beside the gradients, in the cache line that follows those.
TOTALS = np.dtype([(name, np.float32) for name in ("loss", "hits", "signal", "signalled")])


@dataclass(frozen=True)
class Outcome:
    """A whole batch's mean `loss` and number of `hits` before the update, and any `signal` that some rank was sent."""

    loss: float
    hits: float
    signal: int


class Stretch(NamedTuple):
    """A `span` of the flat parameter buffer that is trained, and the `factor` on its learning rate."""

    span: slice
    factor: float


class Stepper:
    """Computes gradients and applies them.

    Attributes:
        loss_inputs: The tensors that the loss reads.
        live: The parameters and statistics that training changes.
        slots: The optimiser's state by name, each laid out like the graph's parameters.
        augment: The function that augments a batch's images and targets, if there is any augmentation.
        moves_targets: Whether that may change the targets.
    """

    def __init__(
        self,
        network: Network,
        settings: Settings,
        ranks: Ranks,
        slots: dict[str, np.ndarray] | None,
        augment_function: Callable[..., Any] | None,
        profile: Profile | None,
    ) -> None:
        """Work out which tensors are trained, and set up the optimiser's state and the augmentation.

        Args:
            network: The network to train in place.
            settings: The loss, the optimiser and all else that decides a step.
            ranks: The MPI processes that share each batch, or only this one.
            slots: The optimiser's state by name, such as Adam's moments. None starts from zeros.
            augment_function: The user's own augmentation, if there is one.
            profile: Collects the time of each kernel, if that is wanted.
        """
        graph = network.graph
        loss = settings.loss
        self.engine = network.engine
        self.graph = graph
        self.predictor = predictor_of(network)
        self.settings = settings
        self.ranks = ranks
        self.profile = profile

        # Weights that the loss does not depend on stay as they are, and do not decay.
        self.loss_inputs = tuple(loss.outputs(graph, network.shapes).values())
        used = {name for node in nodes_needed_for(graph.nodes, self.loss_inputs) for name in node.inputs}
        self.live = frozenset(used.intersection(graph.learned).difference(settings.frozen))
        # What the engine computes in a step: the first output, the loss, and the gradients of the `live` tensors.
        self.job = Job(graph.raw_outputs[:1], loss, self.live, precision=settings.precision)
        self.slots = slots or {slot: memory.zeros(graph.ends["parameter"]) for slot in settings.optimizer.slots}

        target_shape = next(iter(loss.target_shapes(network.output_shape).values()))
        self.augment: Change | None = None
        self.moves_targets = False
        if isinstance(settings.augment, Augment):
            task = task_of_targets(network, loss)
            # Warps targets such as masks and boxes along with their images. None if the targets stay as they are.
            mover = task.objective.target_mover(task.bind(network), settings.augment)
            self.augment = warping(settings.augment, network.layout, mover)
            self.moves_targets = mover is not None
        elif augment_function:
            self.augment = user_change(augment_function, target_shape)
            self.moves_targets = True

        # The slices of the flat parameter buffer that are trained, each with its factor on the learning rate.
        self._stretches = stretches_of(graph, self.live, dict(settings.rates))
        # The optimiser's kernels read the values that change at each step, such as the learning rate, from here.
        self._pace = Pace()
        self._squared_gradients = np.zeros((len(self._stretches), PIECES), np.float32)  # partial sums
        self._stages_by_threads: dict[int, tuple[Stage, Stage]] = {}

    def check_batch(self, samples: int) -> None:
        """Warn if a batch of so many samples leaves a BatchNorm that is trained with one value for each channel."""
        if samples > 1:
            return
        for node in self.graph.nodes:
            shape = self.engine.shapes[node.outputs[0]]
            # `inputs[3]` is the running mean; if it is frozen, the batch's own is not used. `shape` has no batch axis.
            if node.op == "BatchNorm" and node.inputs[3] not in self.settings.frozen and math.prod(shape[1:]) == 1:
                note(
                    f"BatchNorm {node.name!r} gets one value for each channel from a batch of 1, so it cannot "
                    "normalise or learn its statistics; use a larger batch, or leave the layer out"
                )
                return

    def gradients(self, batch: Batch, rows: np.ndarray, step: int, signal: int = 0) -> tuple[Outcome, Plan]:
        """Fill the engine's gradient buffer, and return the batch's outcome and the plan that ran.

        Args:
            batch: This MPI rank's share of the batch.
            rows: The numbers of the whole batch's samples, over all the ranks.
            step: The number of the update, which seeds dropout and augmentation.
            signal: The number of a stop signal, such as SIGINT, that this process was sent, or 0. All ranks are told.
        """
        share = self.ranks.part(len(rows))
        count = share.stop - share.start
        # A batch with `input_names` holds cached activations, so the pass starts at those tensors.
        job = replace(self.job, inputs=batch.input_names) if batch.input_names else self.job
        # A plan is the compiled pass. `prepare` runs its setup, such as folding a BatchNorm into weights, whenever the
        # plan changes. A rank without samples must switch plans too, or its next validation would reuse stale weights.
        plan = self.engine.prepare(self.engine.plan(job, max(1, count)))
        if self.profile:
            self.profile.watch(plan, *self._update_stages())
        total_loss = 0.0
        hits = 0.0
        if count:
            # Random draws depend on the seed, the step and a sample's place in the whole batch, and not on its rank.
            clock = plan.tape.clock
            clock.seed = self.settings.seed
            clock.step = step
            clock.first_sample = share.start
            # This scales the loss's gradient to that of a mean. `mass` is the whole batch's size, or its total weight.
            plan.scale[0] = 1 / batch.mass
            inputs = batch.inputs
            targets = batch.targets
            if self.augment and not batch.input_names:  # cached activations are of augmented images already
                check_images(inputs[0], rows[share])
                images, targets = self.augment(inputs[0], targets, clock)
                inputs = [images, *inputs[1:]]
            plan.run([*inputs, *targets.values()], rows[share])
            total_loss = float(np.add.reduce(plan.losses, dtype=np.float64))
            hits = self.predictor.count_correct(plan.outputs[0].reshape(count, -1), targets)
        if self.ranks.size > 1:
            total_loss, hits, signal = self._sum_over_ranks(count / len(rows), total_loss, hits, signal)
        return Outcome(total_loss / batch.mass, hits, signal), plan

    def _sum_over_ranks(self, share: float, total_loss: float, hits: float, signal: int) -> tuple[float, float, int]:
        """Add up the gradients, BatchNorm's batch statistics and the last three arguments, in one all-reduce.

        `share` is this rank's fraction of the batch, by which its statistics are weighted.

        The flat buffer has the parameters' gradients, then the batch statistics, and then room for the three totals.
        `hits` counts the correct predictions, and `signal` is the number of a stop signal that this rank was sent, or
        0.
        """
        buffer = self.engine.gradients
        ends = self.graph.ends
        # This rank had no samples, so its buffer still holds an earlier step's values.
        if not share:
            buffer[:] = 0
        buffer[ends["parameter"] : ends["statistic"]] *= share
        totals = buffer[ends["statistic"] :].view(TOTALS)
        totals[0] = (total_loss, hits, signal, bool(signal))
        self.ranks.sum(buffer)
        total_loss, hits, sum_of_signals, signalled_ranks = totals[0].tolist()
        # The mean over the ranks that were sent a signal gives that signal's number back.
        return total_loss, hits, round(sum_of_signals / max(1, signalled_ranks))

    def update(self, outcome: Outcome, plan: Plan, step: int, learning_rate: float) -> None:
        """Apply the gradients as update number `step`, from 0. If anything is not finite, raise and change nothing.

        `outcome` and `plan` are what `gradients` returned: the batch's loss, and the compiled pass that computed it.
        """
        measure_norm, descend = self._update_stages()
        measure_norm.run()
        norm = math.sqrt(np.add.reduce(self._squared_gradients, None, np.float64))
        if not math.isfinite(outcome.loss):
            raise diverged("the loss", step + 1, learning_rate)
        if not math.isfinite(norm):
            raise diverged("the gradient", step + 1, learning_rate)
        ends = self.graph.ends
        # BatchNorm leaves the batch's statistics in the gradient buffer, after the parameters' gradients.
        # `tape.update` has the calls that update the running statistics, and is empty if no BatchNorm is trained.
        if plan.tape.update and not np.isfinite(self.engine.gradients[ends["parameter"] : ends["statistic"]]).all():
            raise diverged("BatchNorm's statistics", step + 1, learning_rate)

        clip_norm = self.settings.clip_norm
        # The optimiser's kernels read these values when they run.
        self._pace.rate = learning_rate
        self._pace.gradient_scale = min(1, clip_norm / (norm + 1e-6)) if clip_norm else 1
        self._pace.step = step + 1
        self.engine.note_update()  # so that caches of the old weights are rebuilt
        descend.run()
        # Only now that the step is accepted do BatchNorm's running statistics take in the batch's.
        plan.stages["update"].run()

    def _update_stages(self) -> tuple[Stage, Stage]:
        """Return the kernel calls that sum the squares of the gradients, and those of the optimiser.

        They are recorded on a `Tape` once for each thread count, and run at every update. Each has a call for every
        "stretch": a slice of the flat parameter buffer that is trained, with one factor on its learning rate.
        """
        threads = get_num_threads()
        if threads not in self._stages_by_threads:
            optimizer = self.settings.optimizer
            measure = Tape(machine.kernels(), 1, threads, training=True)
            descend = Tape(machine.kernels(), 1, threads, training=True)
            measure.label = ("gradient norm", "update")  # the layer and the pass that the profiler reports
            descend.label = ("optimiser", "update")
            for (span, factor), sums in zip(self._stretches, self._squared_gradients, strict=True):
                weights = self.graph.values[span]
                gradients = self.engine.gradients[span]
                slots = [self.slots[slot][span] for slot in optimizer.slots]
                measure.call("SumSquares", g=gradients, sums=sums)
                optimizer.record(descend, slots, w=weights, g=gradients, pace=self._pace, factor=factor)
            self._stages_by_threads[threads] = (Stage(measure.calls, {}, measure), Stage(descend.calls, {}, descend))
        return self._stages_by_threads[threads]


def warping(augment: Augment, layout: str, move_targets: TargetMover | None) -> Change:
    """Return a function that applies one random warp to a batch's images, and to its targets if they move.

    Targets such as masks and boxes move, by `move_targets`. `layout` is "NCHW" or "NHWC". The function's `clock` has
    the seed, the step and the first sample's number, which decide the random draws.
    """

    def change(images: np.ndarray, targets: Targets, clock: Clock) -> tuple[np.ndarray, Targets]:
        warp = Warp(augment, clock, layout)
        return warp.images(images), move_targets(targets, warp) if move_targets else targets

    return change


def stretches_of(graph: Graph, live: frozenset[str], factors: dict[str, float]) -> list[Stretch]:
    """Return the slices of the flat parameter buffer that are trained, each with its factor on the learning rate.

    `live` names the trained tensors, and `factors` has a factor for some of them. Neighbours with the same factor are
    merged, so that one kernel call updates them all.
    """
    stretches: list[Stretch] = []
    for name in graph.names("parameter"):
        if name not in live:
            continue
        span = graph.spans[name]
        factor = factors.get(name, 1)
        if stretches and stretches[-1].span.stop == span.start and stretches[-1].factor == factor:
            span = slice(stretches.pop().span.start, span.stop)
        stretches.append(Stretch(span, factor))
    return stretches


def diverged(what: str, step: int, learning_rate: float) -> DivergedError:
    """Return the error for a run in which `what` is no longer finite."""
    return DivergedError(
        f"{what} became NaN or infinite at step {step}, with a learning rate of {learning_rate:g}. Try a lower rate, "
        "a warm-up or gradient clipping, and check that the inputs are on a scale of about 1"
    )
