"""A graph at one batch size: recorded, placed in the arena, and ready to run without allocating."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tipe.engine import arena, chains, machine
from tipe.engine.recording import Recording
from tipe.errors import DataError
from tipe.graph import Graph, Shape
from tipe.ops import shapes_of
from tipe.ops.loss import Loss
from tipe.ops.tape import Buffer, Call, Tape, Value


@dataclass(frozen=True)
class Job:
    """What a plan computes: `outputs`, a `loss`, and gradients for what is `live`.

    If the last of the outputs is `watched`, its gradient comes after it.
    """

    outputs: tuple[str, ...]
    loss: Loss | None = None
    live: frozenset[str] | None = None  # None when predicting
    inputs: tuple[str, ...] | None = None  # the activations that are given, if not the graph's inputs
    watched: bool = False
    precision: str = machine.FLOAT32


class Plan:
    """Until `bind` gives it memory, a plan only knows how much it needs: `floats`."""

    def __init__(
        self, graph: Graph, shapes: dict[str, Shape], job: Job, samples: int, threads: int, gradients: np.ndarray | None
    ) -> None:
        self.samples, self.threads = samples, threads
        tape = self.tape = Tape(machine.kernels(), samples, threads, job.live is not None, machine.cache_bytes())
        tape.may_pair = machine.usable(job.precision) == machine.BFLOAT16
        stretches = {name: graph.padded(name, gradients) for name in job.live or ()}
        inputs = {
            name: Value(shapes[name], tape.buffer(math.prod(shapes[name]))) for name in job.inputs or graph.inputs
        }
        recording = Recording(tape, graph, shapes, stretches, inputs)
        self.flops = recording.flops
        self.scale = np.ones(1, np.float32)  # of the loss's gradient

        self._packs: list[Call] = []
        for value in inputs.values():
            self._pack(value.data, value.size)
        judged = job.loss.outputs(graph, shapes) if job.loss else {}
        names = tuple(dict.fromkeys([*judged.values(), *job.outputs]))
        values = dict(zip(names, recording.forward(names, job.outputs[-1] if job.watched else None), strict=True))
        self._results = [self._unpack(values[name]) for name in job.outputs]
        self._losses = tape.buffer(1)
        if job.loss:
            self._record_loss(job.loss, {role: values[name] for role, name in judged.items()}, recording)
        if job.watched:
            watched = values[job.outputs[-1]]
            self._results.append(self._unpack(Value(watched.shape, recording.gradient(watched))))
        kept = [self._losses] if job.loss else []
        kept += [value.data for value in self._results]
        kept += set(arena.buffers(tape.setup)) & set(arena.buffers(tape.calls))
        self._chains, calls = chains.chained(tape.calls), tape.setup + self._packs + tape.calls
        leading = {id(call) for chain in self._chains for call in chain[:-1]}
        self._offsets, self.floats = arena.place(
            calls, kept, {i for i, call in enumerate(calls) if id(call) in leading}
        )

    def _pack(self, y: Buffer, size: int) -> None:
        self.tape.label = ("input", "forward")
        self._packs.append(self.tape.checked("Pack", y=y, samples=self.samples, size=size))

    def _unpack(self, value: Value) -> Value:
        tape, result = self.tape, Value(value.shape, self.tape.buffer(value.size))
        tape.call("Transpose", x=value.data, y=result.data, matrices=tape.bundles, rows=value.size, columns=tape.lanes)
        return result

    def _record_loss(self, loss: Loss, values: dict[str, Value], recording: Recording) -> None:
        """The loss of the named outputs and, when training, all of the backward pass."""
        tape, passes = self.tape, [recording]
        for name, shape in loss.target_shapes(next(iter(values.values())).shape).items():
            values[name] = Value(shape, tape.buffer(math.prod(shape)))
            self._pack(values[name].data, values[name].size)
        if formula := loss.formula({name: value.shape for name, value in values.items()}):
            passes.insert(0, Recording(tape, formula, shapes_of(formula), {}, values))
            values = {"output": passes[0].forward(formula.outputs)[0]}
        tape.label = ("loss", "forward")
        loss.record(tape, values, losses=self._losses, scale=self.scale, samples=self.samples)
        for part in passes:
            part.backward()

    def bind(self, block: np.ndarray) -> None:
        """Make the kernels, on buffers inside `block`."""
        self._views = {buffer: block[start : start + buffer.floats] for buffer, start in self._offsets.items()}
        tape = self.tape
        self.stages = {
            name: Stage(calls, self._views, tape)
            for name, calls in [("setup", tape.setup), ("pack", self._packs), ("update", tape.update)]
        }
        self.stages["run"] = Stage(tape.calls, self._views, tape, self._chains)
        # Views of the last batch's results, which the next overwrites.
        self.outputs = [
            self._views[value.data][: self.samples * value.size].reshape(self.samples, *value.shape)
            for value in self._results
        ]
        self.losses = self._views.get(self._losses, block)[: self.samples]

    def run(self, arrays: Sequence[np.ndarray], rows: Sequence[int] | np.ndarray) -> None:
        """Run on contiguous float32 or uint8 arrays: the inputs, then any targets. `rows` numbers them in errors."""
        packs = self.stages["pack"].program.kernels
        for pack, array in zip(packs, arrays, strict=True):
            pack.read(array)
        self.stages["pack"].run()
        if not all(pack.finite for pack in packs):
            refuse_non_finite(arrays, rows)
        self.stages["run"].run()


def refuse_non_finite(arrays: Sequence[np.ndarray], rows: Sequence[int] | np.ndarray) -> None:
    """`rows` numbers the samples."""
    for array in arrays:
        for sample in np.flatnonzero(~np.isfinite(array).all(axis=tuple(range(1, array.ndim)))).tolist():
            raise DataError(f"sample {rows[sample]} holds NaN, an infinity or a number too large for float32")


class Stage:
    """Calls made into kernels. While `seconds` is set, it adds up the time of each of the `groups`."""

    def __init__(
        self,
        calls: Sequence[Call],
        views: Mapping[Buffer, np.ndarray],
        tape: Tape,
        groups: list[list[Call]] | None = None,
    ) -> None:
        def kernel(call: Call) -> Any:
            arguments = {name: views[v] if isinstance(v, Buffer) else v for name, v in call.arguments.items()}
            return call.kernel(**arguments)

        def joined(group: list[Call]) -> Any:
            if len(group) == 1:
                return kernel(group[0])
            members = [(kernel(call), *call.channels[:2]) for call in group if call.channels]
            return tape.kernels.Chain(members, chains.channels_at_a_time(group))

        self.groups, self.views, self.threads = groups or [[call] for call in calls], views, tape.threads
        self.program = machine.Program(map(joined, self.groups))
        self.seconds: np.ndarray | None = None

    def run(self) -> None:
        if self.groups:
            machine.run(self.program, self.threads, self.seconds)
