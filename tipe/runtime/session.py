"""Runs lowered programs in this process."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tipe.engine import Engine, machine
from tipe.engine.plan import refuse_non_finite
from tipe.errors import UnsupportedError
from tipe.ops.tape import Buffer
from tipe.runtime.calls import Instruction, LoweredGraph
from tipe.runtime.int8 import Int8Lowering
from tipe.runtime.lowering import Packed
from tipe.runtime.source import constants, layer_type
from tipe.support import memory, native
from tipe.support.chunks import ceil_div
from tipe.support.threads import get_num_threads

LEAST_WORK = 2**17  # multiplications, of a few microseconds: less is not worth handing to another thread
CACHED = 2**17  # floats of one activation, for all the samples that are run together: more would leave L2
MOST_TOGETHER = 12  # samples: as many as fill a tile of a dense layer

Reader = Callable[[slice], list[np.ndarray]]  # gives some rows of each input, as kernels take them


class Executable:
    """A program with memory and compiled kernels."""

    def __init__(self, program: LoweredGraph, images: int) -> None:
        memory.require(4 * program.floats, "predicting")
        self.source, self.arena, kernels = program, memory.zeros(program.floats), machine.kernels()
        arena, grains = self.arena, [ceil_div(LEAST_WORK * call.items, call.work) for call in program.calls]

        def view(data: Buffer | np.ndarray | None) -> np.ndarray | None:
            return arena[program.offsets[data] :] if isinstance(data, Buffer) else data

        self.layers = list(map(layer_of, program.calls))
        calls = [
            kernels.RuntimeCall(
                call.kernel,
                layer,
                *map(view, call.arguments.values()),
                items=call.items,
                grain=grain,
                scratch=4 * call.scratch,
            )
            for call, layer, grain in zip(program.calls, self.layers, grains, strict=True)
        ]
        inputs, outputs = (
            [arena[program.offsets[x.data] :][: images * x.size].reshape(images, *x.shape) for x in tensors]  # type: ignore[index]
            for tensors in (program.inputs, program.outputs)
        )
        self.compiled = kernels.RuntimeProgram(native.Program(calls), inputs, outputs)
        # A program that no second thread could help is so short that finding the shared pool would show in its time.
        self.alone = None
        if all(call.items <= grain for call, grain in zip(program.calls, grains, strict=True)):
            self.scratch = memory.zeros(self.compiled.program.scratch // 4 + 1)
            self.alone = (native.ThreadPool(1), self.scratch.ctypes.data)

    def run(self, arrays: Sequence[np.ndarray], first: int = 0) -> list[np.ndarray]:
        """On contiguous float32 or uint8 arrays, whose samples are numbered from `first`."""
        pool, scratch = self.alone or machine.pool_for(self.compiled.program, get_num_threads())
        results = self.compiled.run(pool, scratch, arrays)
        if results is None:
            refuse_non_finite(arrays, range(first, first + len(arrays[0])))
        return results

    def repeat(self, arrays: Sequence[np.ndarray], times: int, first: int) -> list[np.ndarray]:
        """`run` on so many parts of the arrays, each of which stays on one thread."""
        if times == 1:
            return self.run(arrays, first)
        repeats = machine.kernels().RuntimeRepeats(self.compiled, self.arena, arrays, times)
        machine.run(native.Program([repeats]), get_num_threads())
        if not repeats.finite:
            refuse_non_finite(arrays, range(first, first + len(arrays[0])))
        return repeats.results


def layer_of(call: Instruction) -> np.ndarray:
    layer = np.zeros(1, layer_type())
    for name, value in call.layer.items():
        if isinstance(value, np.ndarray):
            layer[name] = value.ctypes.data
        else:
            layer[name] = constants()[value] if isinstance(value, str) else value
    return layer


class Session:
    """A model's programs. They are made on first use, and again when its weights have changed."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.together = min(max(1, CACHED // engine.largest), MOST_TOGETHER)
        self.lacks_ops = False
        self._state: object = None
        self._packed: dict[tuple[str, ...], Packed] = {}
        self._bound: dict[tuple[tuple[str, ...], int], Executable] = {}

    def run(self, outputs: tuple[str, ...], count: int, read: Reader) -> list[np.ndarray] | None:
        """The outputs, or None if the runtime lacks one of the ops."""
        with self.engine.lock:
            if (state := self.engine.revision()) != self._state:
                self._state, self._packed, self._bound = state, {}, {}
            try:
                if count <= self.together:
                    return self._program(outputs, count).run(read(slice(count)))
                parts = [
                    self._program(outputs, size).repeat(read(slice(start, start + size * times)), times, start)
                    for start, size, times in self._cuts(count)
                ]
            except UnsupportedError:
                self.lacks_ops = True
                return None
        return [np.concatenate(results) for results in zip(*parts, strict=True)]

    def _cuts(self, count: int) -> Iterator[tuple[int, int, int]]:
        """(start, size, times): as many whole groups for each thread as there are, and then the rest, shared."""
        start, threads = 0, get_num_threads()
        while left := count - start:
            rounds = ceil_div(left // threads, self.together)
            size, times = (left // threads // rounds, rounds * threads) if rounds else (min(left, self.together), 1)
            yield start, size, times
            start += size * times

    def _program(self, outputs: tuple[str, ...], images: int) -> Executable:
        if (outputs, images) not in self._bound:
            lowering = Int8Lowering(self.engine.graph, self.engine.shapes, images, self._packed.setdefault(outputs, {}))
            self._bound[outputs, images] = Executable(lowering.program(outputs), images)
        return self._bound[outputs, images]
