"""Runs lowered graphs in this process, on the copy of the runtime's kernels that is compiled into tipe."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tipe.engine import Engine, machine
from tipe.engine.plan import refuse_non_finite
from tipe.errors import UnsupportedError
from tipe.ops.tape import Buffer
from tipe.runtime.calls import Instruction, LoweredGraph, Operand
from tipe.runtime.int8 import Int8Lowering
from tipe.runtime.lowering import PackedWeights
from tipe.runtime.source import constants, layer_type
from tipe.support import memory, native
from tipe.support.chunks import ceil_div
from tipe.support.memory import FLOAT_BYTES
from tipe.support.threads import get_num_threads

MIN_WORK_PER_THREAD = 2**17  # multiplications, or a few microseconds: less is not worth handing to another thread
MAX_ACTIVATION_FLOATS = 2**17  # in one activation, over all the samples of a batch: more would not stay in L2
MAX_BATCH_SIZE = 12  # as many samples as fill a dense layer's register tile

Reader = Callable[[slice], list[np.ndarray]]  # returns a slice of each input's samples, as contiguous float32 or uint8


class Executable:
    """A lowered graph that has been given memory and compiled kernels, and so is ready to run.

    Args:
        program: The lowered graph.
        images: The number of samples that it was lowered for.
    """

    def __init__(self, program: LoweredGraph, images: int) -> None:
        """Allocate memory for a list of kernel calls that was made for `images` samples, and bind the kernels to it."""
        memory.require(FLOAT_BYTES * program.floats, "predicting")
        self.program = program  # the structs hold only the addresses of its weights, so this keeps them alive
        self.images = images
        self.arena = memory.zeros(program.floats)  # one block for all the activations
        # Each call's sizes and weights, as a C struct. The kernels hold only its address, so this keeps it alive.
        self.structs = [layer_struct(call) for call in program.calls]

        kernels = machine.kernels()
        compiled_calls = []
        for call, struct in zip(program.calls, self.structs, strict=True):
            arrays = [self._array_of(data) for data in call.arguments.values()]  # input, second input, output
            # Threads share a call's `items`, its independent pieces of work, taking at least `grain` each. `scratch` is
            # the bytes of temporary memory for each thread.
            compiled_call = kernels.RuntimeCall(
                call.kernel,
                struct,
                *arrays,
                items=call.items,
                grain=min_items_per_thread(call),
                scratch=FLOAT_BYTES * call.scratch,
            )
            compiled_calls.append(compiled_call)
        inputs = [self._batch_view(x) for x in program.inputs]
        outputs = [self._batch_view(y) for y in program.outputs]
        self.compiled = kernels.RuntimeProgram(native.Program(compiled_calls), inputs, outputs)

        # A program that no second thread could help is so short that looking up the shared pool would show in its
        # time. It gets a one-thread pool and scratch memory of its own.
        self.private_pool_and_scratch = None
        if all(call.items <= min_items_per_thread(call) for call in program.calls):
            self.scratch = memory.zeros(self.compiled.program.scratch // FLOAT_BYTES + 1)
            self.private_pool_and_scratch = (native.ThreadPool(1), self.scratch.ctypes.data)

    def _array_of(self, data: Buffer | np.ndarray | None) -> np.ndarray | None:
        """Return the memory behind a kernel's argument: the arena from a buffer's offset on, or a constant as it is.

        The arena is the one array that holds all the activations. An input that the kernel lacks stays None.
        """
        return self.arena[self.program.offsets[data] :] if isinstance(data, Buffer) else data

    def _batch_view(self, x: Operand) -> np.ndarray:
        """Return a view of an input or output in the arena, of shape (samples, *x.shape).

        The arena is the one flat array that holds all the activations, each at its own offset.
        """
        assert isinstance(x.data, Buffer)
        start = self.program.offsets[x.data]
        return self.arena[start : start + self.images * x.size].reshape(self.images, *x.shape)

    def run(self, arrays: Sequence[np.ndarray], first: int = 0) -> list[np.ndarray]:
        """Run one batch, with the threads sharing each kernel call, and return copies of the outputs.

        Args:
            arrays: The inputs, as contiguous float32 or uint8 arrays.
            first: The index of the first sample in its data set, for error messages.

        Raises:
            DataError: If a sample holds NaN or an infinity.
        """
        # A program that is too short to share among threads has a one-thread pool and scratch memory of its own.
        pool, scratch = self.private_pool_and_scratch or machine.pool_for(self.compiled.program, get_num_threads())
        results = self.compiled.run(pool, scratch, arrays)
        if results is None:  # an input was not finite
            refuse_non_finite(arrays, range(first, first + len(arrays[0])))
        return results

    def run_batches(self, arrays: Sequence[np.ndarray], batch_count: int, first: int) -> list[np.ndarray]:
        """Run arrays that hold `batch_count` batches end to end, and return the outputs of them all.

        If there are several batches, they run in parallel, and each stays on one thread. `first` is the index of
        the first sample in its data set, for the DataError that is raised if a sample holds NaN or an infinity.
        """
        if batch_count == 1:
            return self.run(arrays, first)
        # This kernel runs the whole program once for each batch, with a separate copy of the arena for each thread.
        repeats = machine.kernels().RuntimeRepeats(self.compiled, self.arena, arrays, batch_count)
        machine.run(native.Program([repeats]), get_num_threads())
        if not repeats.finite:
            refuse_non_finite(arrays, range(first, first + len(arrays[0])))
        return repeats.results


def min_items_per_thread(call: Instruction) -> int:
    """Return the fewest of a call's work items that are worth handing to another thread.

    A kernel call is divided into `call.items` independent pieces, which together take about `call.work` operations.
    """
    return ceil_div(MIN_WORK_PER_THREAD * call.items, call.work)


def layer_struct(call: Instruction) -> np.ndarray:
    """Return a call's fields as the C struct `layer`, in a structured array of one element.

    The kernel gets its sizes and weights through this struct. `call.layer` has their values, by field name.
    An array is stored as its address, and the name of an enum member as its value.
    """
    struct = np.zeros(1, layer_type())
    for name, value in call.layer.items():
        if isinstance(value, np.ndarray):
            struct[name] = value.ctypes.data
        elif isinstance(value, str):
            struct[name] = constants()[value]
        else:
            struct[name] = value
    return struct


class Session:
    """A cache of one model's executables, which are built on first use and again after its weights change.

    Attributes:
        engine: The model's engine, which holds its graph and tracks changes to its weights.
        max_batch_size: The most samples that one executable runs together.
        lacks_ops: True once a run has failed because the runtime has no kernel for one of the model's ops.
    """

    def __init__(self, engine: Engine) -> None:
        """Start an empty cache of executables, the compiled programs that predict with the `engine`'s model."""
        self.engine = engine
        # `engine.largest` is the number of floats in one sample's largest activation.
        self.max_batch_size = min(max(1, MAX_ACTIVATION_FLOATS // engine.largest), MAX_BATCH_SIZE)
        self.lacks_ops = False  # becomes True if the runtime has no kernel for one of the model's ops
        # The version of the weights that the caches were made from. Packed weights are rearranged for the kernels.
        self._weights_revision: tuple[int, int] | None = None
        self._packed_weights: dict[tuple[str, ...], PackedWeights] = {}  # by outputs
        self._executables: dict[tuple[tuple[str, ...], int], Executable] = {}  # by outputs and batch size

    def run(self, outputs: tuple[str, ...], count: int, read: Reader) -> list[np.ndarray] | None:
        """Return the named outputs for `count` samples, or None if the runtime has no kernel for one of the ops.

        `read` takes a slice of the samples, and returns the model's inputs for them.
        """
        with self.engine.lock:
            revision = self.engine.graph.revision()
            # The cached executables (compiled kernel calls) hold copies of the weights, so they go when those change.
            if revision != self._weights_revision:
                self._weights_revision = revision
                self._packed_weights = {}
                self._executables = {}
            try:
                if count <= self.max_batch_size:
                    return self._executable(outputs, count).run(read(slice(count)))
                results = []
                for start, batch_size, batch_count in self._split_into_batches(count):
                    executable = self._executable(outputs, batch_size)
                    rows = slice(start, start + batch_size * batch_count)
                    results.append(executable.run_batches(read(rows), batch_count, start))
            except UnsupportedError:
                self.lacks_ops = True  # so that the model uses the training engine from now on
                return None
        return [np.concatenate(pieces) for pieces in zip(*results, strict=True)]

    def _split_into_batches(self, count: int) -> Iterator[tuple[int, int, int]]:
        """Split `count` samples into runs of equal batches, and yield each run's (start, batch size, batch count).

        As far as possible, every thread gets the same number of whole batches. Once there are fewer samples left than
        threads, they go one batch at a time, which the threads share.
        """
        threads = get_num_threads()
        start = 0
        while start < count:
            remaining = count - start
            samples_per_thread = remaining // threads
            if samples_per_thread:
                batches_per_thread = ceil_div(samples_per_thread, self.max_batch_size)
                batch_size = samples_per_thread // batches_per_thread
                batch_count = batches_per_thread * threads
            else:
                batch_size = min(remaining, self.max_batch_size)
                batch_count = 1
            yield start, batch_size, batch_count
            start += batch_size * batch_count

    def _executable(self, outputs: tuple[str, ...], batch_size: int) -> Executable:
        """Return the executable for these outputs and this batch size, building it if it is not in the cache.

        An executable is the runtime's kernel calls with their memory, ready to run.
        """
        key = (outputs, batch_size)
        if key not in self._executables:
            # The lowering turns the graph into kernel calls; despite its name, it handles float graphs too. It fills
            # `packed_weights` with the weights rearranged for the kernels, which every batch size shares.
            packed_weights = self._packed_weights.setdefault(outputs, {})
            lowering = Int8Lowering(self.engine.graph, self.engine.shapes, batch_size, packed_weights)
            self._executables[key] = Executable(lowering.program(outputs), batch_size)
        return self._executables[key]
