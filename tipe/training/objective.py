"""The steps of any models that are trained by an objective, and `grad`, which differentiates one by its inputs."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tipe.augment import Augment, Warp, check_images
from tipe.data.batches import Arrays, Batches, DatasetBatches, batches_of, checked_arrays, unpack_arrays
from tipe.data.dataset import Dataset
from tipe.engine import Engine, PlanCache
from tipe.engine.machine import FLOAT32
from tipe.engine.plan import Job, Plan
from tipe.errors import ArgumentError, DataError, check_int
from tipe.evaluation import LossEvaluation
from tipe.graph import Graph
from tipe.graph.joined import parts_of
from tipe.nn.formula import name_of
from tipe.ops.builder import trained_by
from tipe.ops.loss import ObjectiveMean
from tipe.support.native import Clock
from tipe.support.records import LARGEST_INT
from tipe.training.base_session import BaseSession, Execution
from tipe.training.loop import FitOptions
from tipe.training.passes import Pass
from tipe.training.profile import Profile
from tipe.training.ranks import Ranks
from tipe.training.state import Progress, Settings
from tipe.training.stepper import Stepper, UserFunctions
from tipe.training.tracing import ObjectiveFunction, Trace, takes_labels, trace

MOST_TRACES = 32  # that are kept, for as many shapes of batch


class CompiledObjective(NamedTuple):
    """A `trace` of an objective, the `engine` that runs its graph, and the `job` for that."""

    trace: Trace
    engine: Engine
    job: Job


class ObjectiveStepper(Stepper):
    """Trains the weights of a graph by a user's objective. A batch is a list of arrays."""

    def __init__(
        self,
        objective: ObjectiveFunction,
        cache: PlanCache,
        settings: Settings,
        ranks: Ranks,
        slots: dict[str, np.ndarray] | None,
        functions: UserFunctions,
        profile: Profile | None,
    ) -> None:
        """Keep the `objective`, which is traced when the first batch comes. `Stepper` describes the other arguments."""
        super().__init__(cache, settings, ranks, slots, functions, profile)
        self.objective = objective
        graph = self.graph
        # Models may share a tensor, which then has several names. It goes by the first, and is frozen by any.
        first_names = {place: name for name, place in reversed(graph.places.items())}
        frozen = {graph.places[name] for name in settings.frozen if name in graph.places}
        self.tracked = frozenset(name for place, name in first_names.items() if place not in frozen)
        self.live = self.tracked  # until a trace shows which of them the loss reaches
        self._compiled: dict[tuple[object, ...], CompiledObjective] = {}
        self._logged: tuple[str, ...] = ()  # the names of the last pass's outputs

    def compiled(self, arrays: Arrays, samples: int, training: bool) -> CompiledObjective:
        """Return the objective for so many `samples` shaped like those of the arrays, tracing it if need be."""
        key = (samples, training, *(array.shape[1:] for array in arrays))
        if key not in self._compiled or not self._compiled[key].trace.is_fresh:
            traced = trace(self.objective, arrays, samples, self.graph if training else None)
            loss, *logged = traced.graph.outputs
            live = frozenset(trained_by(traced.graph, [loss]) & self.tracked if training else ())
            if training:
                self._check_all_are_reached(live)
            job = Job(
                tuple(logged), self.settings.loss, live, precision=self.settings.precision if training else FLOAT32
            )
            if len(self._compiled) >= MOST_TRACES:
                del self._compiled[next(iter(self._compiled))]
            self._compiled[key] = CompiledObjective(traced, Engine(traced.graph, self.cache), job)
        return self._compiled[key]

    def _check_all_are_reached(self, live: frozenset[str]) -> None:
        """Raise an ArgumentError that names a model which is to be trained, but none of whose parameters is `live`."""
        reached = {self.graph.places[name] for name in live}
        trainable = {self.graph.places[name] for name in self.tracked}
        for part, graph in parts_of(self.graph).items():
            names = graph.names("parameter")
            places = trainable.intersection(graph.places[name] for name in names)
            if places and places.isdisjoint(reached):
                which = f"model {part!r}" if part else "model"
                raise ArgumentError(
                    f"the loss of {name_of(self.objective)} never reaches the trainer's {which}, whose weights begin "
                    f"with {names[0]!r}: the objective does not use it, or only through detach() or a comparison"
                )

    def make_pass(self, batch: Arrays, rows: np.ndarray, clock: Clock) -> Pass:
        """Return the pass of this rank's share of a batch, augmented. `rows` numbers the samples of all ranks."""
        share = self.ranks.part(len(rows))
        compiled = self.compiled(batch, max(1, share.stop - share.start), training=True)
        self.live = compiled.job.live or frozenset()
        self._logged = compiled.trace.logged
        arrays = compiled.trace.for_kernels(batch, share)
        if isinstance(self.settings.augment, Augment):
            if arrays[0].ndim != 4 or any(array.ndim > 2 for array in arrays[1:]):
                raise ArgumentError(
                    "with an objective, augment= needs batches whose first array alone is images. Otherwise call the "
                    "Augment on them in a generator function, and give that to `fit`"
                )
            if len(arrays[0]):
                check_images(arrays[0], rows[share])
                arrays[0] = Warp(self.settings.augment, clock).images(arrays[0])
        return Pass(compiled.engine, compiled.job, arrays, len(rows), clock)

    def sums_of(self, work: Pass, plan: Plan) -> dict[str, float]:
        """Return the sum over the samples of each value that the objective logs. A sample's value is its mean."""
        totals = [output.mean(dtype=np.float64) * work.count if work.count else 0 for output in plan.outputs]
        return dict(zip(self._logged, map(float, totals), strict=True))

    def evaluate(self, batches: Batches, batch_size: int) -> LossEvaluation:
        """Return the mean of the objective's values over some batches, with every model in inference mode.

        Each MPI rank runs all of them. Any noise is the same in each evaluation.
        """
        losses = []
        sums: dict[str, float] = {}
        clock = Clock()
        clock.seed = self.settings.seed
        for _, rows, arrays in batches.epoch(0, 0, batch_size, None):
            with self.cache.lock:
                compiled = self.compiled(arrays, len(rows), training=False)
                clock.first_sample = int(rows[0])
                work = Pass(compiled.engine, compiled.job, compiled.trace.for_kernels(arrays), len(rows), clock)
                plan = work.plan(work.job)
                plan.run(work.arrays, rows)
                losses.append(plan.losses.copy())
                for name, output in zip(compiled.trace.logged, plan.outputs, strict=True):
                    sums[name] = sums.get(name, 0) + float(output.mean(dtype=np.float64)) * len(rows)
        all_losses = np.concatenate(losses)
        return LossEvaluation.of(all_losses, {name: total / len(all_losses) for name, total in sums.items()})


class ObjectiveSession(BaseSession):
    """Trains the weights of a `graph` in place, by an `objective`. `BaseSession` describes the other arguments."""

    _stepper: ObjectiveStepper

    def __init__(
        self,
        graph: Graph,
        objective: ObjectiveFunction,
        settings: Settings,
        execution: Execution,
        functions: UserFunctions,
    ) -> None:
        """Set up a new run."""
        self.objective = objective
        self.cache = PlanCache(graph)
        super().__init__(settings, Progress(), execution, None, functions)

    def new_stepper(self, settings: Settings, slots: dict[str, np.ndarray] | None) -> ObjectiveStepper:
        """Return the object that computes and applies updates, for those settings and that state of the optimiser."""
        return ObjectiveStepper(self.objective, self.cache, settings, self.ranks, slots, self.functions, self.profile)

    def batches_of(self, data: object, what: str) -> Batches:
        """Return a user's data as batches. A `Dataset` gives its labels only to an objective that takes them."""
        batches = batches_of(data, unpack_arrays, what)
        return DatasetBatches(data, with_labels=takes_labels(self.objective)) if isinstance(data, Dataset) else batches

    def evaluate(self, data: Batches, batch_size: int) -> LossEvaluation:
        """Return the mean of the objective's values over some batches, with every model in inference mode."""
        return self._stepper.evaluate(data, batch_size)

    def fit_batches(self, data: Batches, validation: Batches | None, options: FitOptions) -> None:
        """Train until the run's epochs are finished, or it is stopped."""
        planned = self.planned(data, validation, options)
        if planned:
            validator = functools.partial(self.evaluate, validation, planned.batch_size) if validation else None
            self.run_epochs(planned, data, validator, options)


def grad(function: ObjectiveFunction, *arrays: ArrayLike, seed: int = 0) -> tuple[float, tuple[np.ndarray | None, ...]]:
    """Compute the value of an objective, and its gradient with respect to each input. No model changes.

    Models are in inference mode, unless they are called with `training=True`. The function is traced in each call.

    Args:
        function: It gets a symbol for each array, and returns a value for each sample, or a dict with a "loss".
        *arrays: A batch. uint8 images are divided by 255, and their gradient is by the pixels from 0 to 1.
        seed: Decides any noise and dropout.

    Returns:
        The mean of the function's values, and its gradient for each array. That is None for other integers.

    Example:
        >>> value, (slope, _) = tipe.grad(lambda x, power: x**power, [3.0], [2])
        >>> value, slope.tolist()
        (9.0, [6.0])
    """
    if not callable(function) or isinstance(function, type):
        raise ArgumentError(f"expected a function of symbols, found {function!r:.80}")
    batch = checked_arrays(arrays)
    count = len(batch[0])
    if not count:
        raise DataError("the batch is empty")
    clock = Clock()
    clock.seed = check_int("seed", seed, 0, LARGEST_INT)
    traced = trace(function, batch, count, None)
    inputs = dict(zip(traced.graph.inputs, batch, strict=True))
    wanted = tuple(name for name, array in inputs.items() if array.dtype.kind == "f" or traced.is_scaled(name, array))
    job = Job((), ObjectiveMean(name_of(function)), frozenset(), gradients_of=wanted)
    work = Pass(Engine(traced.graph), job, traced.for_kernels(batch), count, clock)
    plan = work.plan(job)
    plan.scale[0] = 1 / count
    plan.run(work.arrays, range(count))
    gradients = {name: output.copy() for name, output in zip(wanted, plan.outputs, strict=True)}
    return float(plan.losses.mean(dtype=np.float64)), tuple(map(gradients.get, inputs))
