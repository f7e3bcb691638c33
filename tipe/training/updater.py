"""`Updater`, which accumulates and clips the gradients, runs the optimiser, and averages the weights."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from tipe.engine import PlanCache, machine
from tipe.engine.plan import Stage
from tipe.graph import Graph
from tipe.graph.storage import Place
from tipe.ops.tape import PIECES, Tape
from tipe.support.native import Pace
from tipe.support.threads import get_num_threads
from tipe.training.state import Settings


class Stretch(NamedTuple):
    """Neighbouring parameters that one kernel call updates.

    Attributes:
        place: Where their values lie.
        span: Their slice of the gradient buffer, and of each array of the optimiser's state.
        factor: What their learning rate is multiplied by.
    """

    place: Place
    span: slice
    factor: float


def stretches_of(graph: Graph, names: Collection[str], factors: dict[str, float]) -> list[Stretch]:
    """Return the parameters among `names` as stretches. `factors` has one on the learning rate for some of them."""
    stretches: list[Stretch] = []
    for name in graph.names("parameter"):
        if name not in names:
            continue
        stretch = Stretch(graph.places[name], graph.spans[name], factors.get(name, 1))
        if stretches and continues(stretches[-1], stretch):
            last = stretches.pop()
            stretch = Stretch(
                last.place._replace(stop=stretch.place.stop), slice(last.span.start, stretch.span.stop), last.factor
            )
        stretches.append(stretch)
    return stretches


def continues(first: Stretch, second: Stretch) -> bool:
    """Return whether one stretch follows another, in the weights and the gradients, with the same factor."""
    are_neighbours = first.place.storage is second.place.storage and first.place.stop == second.place.start
    return are_neighbours and first.span.stop == second.span.start and first.factor == second.factor


class Updater:
    """Runs the kernels that read the gradient buffer and change the weights.

    Args:
        cache: It has the gradient buffer, and the graph that this is laid out by.
        settings: The optimiser, the clipping, the rates and the decay of the average.
        slots: The state arrays by name, each laid out like the parameters' gradients.
        live: The tensors that get a gradient.
        tracked: The tensors whose state a checkpoint keeps, and whose average is taken. They include `live`.
    """

    def __init__(
        self,
        cache: PlanCache,
        settings: Settings,
        slots: dict[str, np.ndarray],
        live: Collection[str],
        tracked: Collection[str],
    ) -> None:
        """Find the stretches to update. The kernel calls are recorded when they are first needed."""
        self.cache = cache
        self.settings = settings
        self.slots = slots
        self._stretches = stretches_of(cache.layout, live, dict(settings.rates))
        self._tracked = stretches_of(cache.layout, tracked, {})
        self._pace = (
            Pace()
        )  # the kernels read the values that change at each step, such as the learning rate, from here
        self._squared_gradients = np.zeros((len(self._stretches), PIECES), np.float32)  # partial sums
        self._stages: dict[tuple[str, int], Stage] = {}  # by label and thread count

    def _stage(self, label: str, stretches: list[Stretch], record: Callable[[Tape, int, Stretch], None]) -> Stage:
        """Return the stage of that `label`, for which `record` adds a call for each stretch, given its number too."""
        key = (label, get_num_threads())
        if key not in self._stages:
            tape = Tape(machine.kernels(), 1, get_num_threads(), training=True)
            tape.label = (label, "update")  # the layer and the pass that the profiler reports
            for number, stretch in enumerate(stretches):
                record(tape, number, stretch)
            self._stages[key] = Stage(tape.calls, {}, tape)
        return self._stages[key]

    def usual_stages(self) -> tuple[Stage, Stage]:
        """Return the two stages that every update runs: the sum of the squared gradients, and the optimiser."""
        return self._norm_stage(), self._optimizer_stage()

    def _norm_stage(self) -> Stage:
        """Return the stage that sums the squared gradients."""

        def measure(tape: Tape, number: int, stretch: Stretch) -> None:
            tape.call("SumSquares", g=self.cache.gradients[stretch.span], sums=self._squared_gradients[number])

        return self._stage("gradient norm", self._stretches, measure)

    def _optimizer_stage(self) -> Stage:
        """Return the stage that updates the weights."""
        optimizer = self.settings.optimizer

        def descend(tape: Tape, number: int, stretch: Stretch) -> None:
            slots = [self.slots[slot][stretch.span] for slot in optimizer.slots]
            gradients = self.cache.gradients[stretch.span]
            optimizer.record(tape, slots, w=stretch.place.values, g=gradients, pace=self._pace, factor=stretch.factor)

        return self._stage("optimiser", self._stretches, descend)

    def gradient_norm(self) -> float:
        """Return the length of the whole gradient, which is not finite if any of its values is not."""
        self._norm_stage().run()
        return math.sqrt(np.add.reduce(self._squared_gradients, None, np.float64))

    def _move(self, label: str, target: np.ndarray, source: np.ndarray | None, share: float) -> None:
        """Move a flat buffer by a `share` of the way towards another, or with None towards the tracked weights."""

        def record(tape: Tape, number: int, stretch: Stretch) -> None:
            values = stretch.place.values if source is None else source[stretch.span]
            tape.call("RunningAverage", w=target[stretch.span], g=values, pace=self._pace)

        self._pace.rate = share
        self._stage(label, self._tracked if source is None else self._stretches, record).run()

    def accumulate(self, share: float) -> None:
        """Take the gradient into the mean of those since the last update, of which it is that `share`."""
        self._move("accumulation", self.slots["accumulated"], self.cache.gradients, share)

    def take_accumulated(self) -> None:
        """Put the mean of the accumulated gradients into the gradient buffer."""
        self._move("accumulated gradient", self.cache.gradients, self.slots["accumulated"], 1)

    def descend(self, norm: float, step: int, learning_rate: float) -> None:
        """Apply the gradient, whose length is `norm`, as update number `step`, counted from 0."""
        clip_norm = self.settings.clip_norm
        self._pace.rate = learning_rate
        self._pace.gradient_scale = min(1, clip_norm / (norm + 1e-6)) if clip_norm else 1
        self._pace.step = step + 1
        self.cache.layout.note_update()  # so that caches of the old weights are rebuilt
        self._optimizer_stage().run()
        if self.settings.ema is not None:  # as in PyTorch, the average starts from the weights after the first update
            self._move("average", self.slots["average"], None, 1 - self.settings.ema if step else 1)

    @contextlib.contextmanager
    def averaged_weights(self, step: int) -> Iterator[None]:
        """Give the model the average of its weights within a `with` block, if there is one by that `step`."""
        if self.settings.ema is None or not step:
            yield
            return
        with self.cache.lock:
            weights = [stretch.place.values.copy() for stretch in self._tracked]
            try:
                self._set_weights([self.slots["average"][stretch.span] for stretch in self._tracked])
                yield
            finally:
                self._set_weights(weights)

    def _set_weights(self, arrays: list[np.ndarray]) -> None:
        """Copy an array into each of the tracked stretches."""
        for stretch, array in zip(self._tracked, arrays, strict=True):
            stretch.place.values[:] = array
        self.cache.layout.note_update()
