"""Compiles a graph for one batch size into a plan: kernel calls on fixed buffers, which run without allocating.

To *pack* a batch is to copy it from the user's order, [sample][element], into the engine's, in which each sample has
one lane of a SIMD vector. To *unpack* a result is the reverse.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tipe.engine import arena, chains, machine
from tipe.engine.recording import Recording
from tipe.errors import DataError
from tipe.graph import Graph, Shape
from tipe.ops import shapes_of
from tipe.ops.loss import Loss
from tipe.ops.tape import Buffer, Call, Tape, Value
from tipe.ops.volumes import in_two_dimensions


@dataclass(frozen=True)
class Job:
    """A description of what a plan computes.

    Attributes:
        outputs: The names of the tensors to return.
        loss: The loss to compute, if any.
        live: The names of the stored tensors that training changes, which get gradients. None when predicting.
        inputs: The names of the activations that the caller supplies, if those are not the graph's inputs.
        watched: If True, the loss's gradient with respect to the last of `outputs` is returned as one more output.
        gradients_of: The inputs for which the loss's gradient is returned, as more outputs.
        precision: The precision that is asked for in matrix products: "fp32" or "mixed".
    """

    outputs: tuple[str, ...]
    loss: Loss | None = None
    live: frozenset[str] | None = None
    inputs: tuple[str, ...] | None = None
    watched: bool = False
    gradients_of: tuple[str, ...] = ()
    precision: str = machine.FLOAT32


class Plan:
    """The kernel calls that carry out a job for one batch size. It can run once `bind` has given it memory.

    Args:
        graph: The network.
        shapes: The shape of every tensor, without the batch axis.
        job: What to compute.
        samples: The batch size.
        threads: The number of threads to run on.
        gradients: The array that each trained weight's gradient is written to, by the weight's name.

    Attributes:
        tape: The recorded kernel calls.
        floats: The size of the arena that the plan needs.
        flops: The floating-point operations for one sample, by (layer, "forward" or "backward").
        scale: An array of one number, which multiplies the loss's gradient.
        stages: After `bind`, the stages "setup" (transforms fixed weights), "pack" (copies the batch in), "run" (the
            forward and backward passes) and "update" (what takes effect only if a training step is accepted).
        outputs: After `bind`, views of the last batch's outputs. The next batch overwrites them.
        losses: After `bind`, a view of each sample's loss in the last batch, if the job has a loss.
    """

    def __init__(
        self,
        graph: Graph,
        shapes: dict[str, Shape],
        job: Job,
        samples: int,
        threads: int,
        gradients: Mapping[str, np.ndarray],
    ) -> None:
        """Record a job's kernel calls for a batch of `samples`, and work out where their buffers go. Nothing is run.

        `job.live` names the weights to train, and is None when predicting. Their gradients go to the arrays in
        `gradients`. With `job.watched`, the loss's gradient at the last output is one more result, as Grad-CAM needs.
        """
        loss_inputs = job.loss.outputs(graph, shapes) if job.loss else {}  # tensors' names, by their role in the loss
        graph, shapes = in_two_dimensions(graph, shapes)
        self.samples = samples
        self.threads = threads
        is_training = job.live is not None
        # The tape collects the kernel calls, to run later.
        self.tape = Tape(machine.kernels(), samples, threads, is_training, machine.cache_bytes())
        self.tape.narrow_formats = machine.narrow_formats(job.precision)
        self.scale = np.ones(1, np.float32)  # the trainer sets this factor of the loss's gradient for each batch
        self._pack_calls: list[Call] = []  # they copy each batch's arrays in
        self._losses = self.tape.buffer(1)  # one for each sample

        inputs = {name: self._add_input(shapes[name]) for name in job.inputs or graph.inputs}
        for name in job.gradients_of:
            inputs[name].learns = True
        # The recording puts the graph's layers on the tape.
        recording = Recording(self.tape, graph, shapes, gradients, inputs)
        self.flops = recording.flops

        needed_names = tuple(dict.fromkeys([*loss_inputs.values(), *job.outputs]))
        watched_name = job.outputs[-1] if job.watched else None
        values = dict(zip(needed_names, recording.forward(needed_names, watched_name), strict=True))
        # `_unpack` copies a tensor from the engine's SIMD layout into the usual order, one sample after another.
        self._results = [self._unpack(values[name]) for name in job.outputs]
        if job.loss:
            self._record_loss(job.loss, {role: values[name] for role, name in loss_inputs.items()}, recording)
        for leaf in [values[watched_name]] if watched_name else [inputs[name] for name in job.gradients_of]:
            self._results.append(self._unpack(Value(leaf.shape, recording.gradient(leaf))))

        # Neighbouring calls that never mix channels are grouped, to run a few channels at a time in the cache.
        self._chains = chains.group_into_chains(self.tape.calls)
        self._offsets, self.floats = self._place_buffers(has_loss=job.loss is not None)

    def _add_input(self, shape: Shape) -> Value:
        """Return a new activation, and record the call that packs the next of `run`'s arrays into it.

        Packing copies a batch from [sample][element] order into the engine's, with one sample in each SIMD lane. `run`
        must get its arrays in the order in which they are added here.
        """
        size = math.prod(shape)
        value = Value(shape, self.tape.buffer(size))
        self.tape.label = ("input", "forward")  # the layer and the pass that a profile lists the call under
        # `checked` builds the call without adding it to the tape, since packing runs as a stage of its own.
        self._pack_calls.append(self.tape.checked("Pack", y=value.data, samples=self.samples, size=size))
        return value

    def _unpack(self, value: Value) -> Value:
        """Record a call that copies an activation out of the SIMD lanes, one sample after another; return the copy."""
        tape = self.tape
        result = Value(value.shape, tape.buffer(value.size))
        # A bundle, the samples that share a SIMD vector, is stored as [element][lane]. It becomes [lane][element].
        tape.call("Transpose", x=value.data, y=result.data, matrices=tape.bundles, rows=value.size, columns=tape.lanes)
        return result

    def _record_loss(self, loss: Loss, values: dict[str, Value], network: Recording) -> None:
        """Record the loss and, when training, the whole backward pass.

        Args:
            loss: The loss. If it has a formula, that is a small graph of its own, which runs after the network.
            values: The network's outputs, by the loss's name for each, such as "output". The targets are added to it.
            network: The recording of the network's forward pass: its kernel calls, which are on the tape to run later.
        """
        first_output = next(iter(values.values()))
        for name, shape in loss.target_shapes(first_output.shape).items():
            # Each target becomes one more input, which the caller supplies with every batch.
            values[name] = self._add_input(shape)

        backward_order = [network]
        formula = loss.formula({name: value.shape for name, value in values.items()})
        if formula:
            # The empty dict says that the formula has no weights to train.
            formula_recording = Recording(self.tape, formula, shapes_of(formula), {}, values)
            values = {"output": formula_recording.forward(formula.outputs)[0]}
            backward_order = [formula_recording, network]

        # The label is for profiles. The loss's kernel writes `_losses`, and the outputs' gradients times `scale`.
        self.tape.label = ("loss", "forward")
        loss.record(self.tape, values, losses=self._losses, scale=self.scale, samples=self.samples)
        for recording in backward_order:
            recording.backward()

    def _place_buffers(self, has_loss: bool) -> tuple[dict[Buffer, int], int]:
        """Return the offset of each buffer in the arena, and the size of the arena, in floats.

        The arena is the one block of memory that holds all the buffers. A buffer's space is reused after its last use,
        unless it is `kept`.
        """
        tape = self.tape
        # The losses and the results are read after the run.
        kept = [self._losses] if has_loss else []
        kept += [value.data for value in self._results]
        # `tape.setup` has calls that run once, to transform fixed weights. `tape.calls` read those for every batch.
        kept += set(arena.buffers(tape.setup)) & set(arena.buffers(tape.calls))

        calls = tape.setup + self._pack_calls + tape.calls
        # A chain is a list of calls that take turns, a few channels at a time. So none of them may reuse the space that
        # another frees, and `interleaved` marks each call that runs together with the next.
        chained_to_next = {id(call) for chain in self._chains for call in chain[:-1]}
        interleaved = {index for index, call in enumerate(calls) if id(call) in chained_to_next}
        return arena.place(calls, kept, interleaved)

    def bind(self, block: np.ndarray) -> None:
        """Create the plan's kernels, with their buffers in `block`, a float32 array of `self.floats` values or more.

        They are grouped into stages: "setup" transforms fixed weights, once; "pack" copies a batch in; "run" is the
        forward and backward passes; and "update" has the calls that run only after a training step that did not
        diverge.
        """
        tape = self.tape
        views = {buffer: block[start : start + buffer.floats] for buffer, start in self._offsets.items()}
        self.stages = {
            "setup": Stage(tape.setup, views, tape),
            "pack": Stage(self._pack_calls, views, tape),
            "update": Stage(tape.update, views, tape),
            "run": Stage(tape.calls, views, tape, self._chains),
        }
        # The buffers have room for whole SIMD vectors of samples, so cut them to the batch size.
        self.outputs = [
            views[value.data][: self.samples * value.size].reshape(self.samples, *value.shape)
            for value in self._results
        ]
        self.losses = views.get(self._losses, block)[: self.samples]  # meaningless if the job has no loss

    def run(self, arrays: Sequence[np.ndarray], rows: Sequence[int] | np.ndarray) -> None:
        """Run the plan on one batch, and leave the results in `outputs` and `losses`.

        Args:
            arrays: The inputs and then any targets, as contiguous float32 or uint8 arrays.
            rows: Each sample's index in its data set, for error messages.

        Raises:
            DataError: If a sample holds NaN or an infinity.
        """
        # There is a kernel for each array, which copies it into the engine's layout and notes whether it is finite.
        pack_kernels = self.stages["pack"].program.kernels
        for kernel, array in zip(pack_kernels, arrays, strict=True):
            kernel.read(array)  # only points the kernel at the array
        self.stages["pack"].run()
        if not all(kernel.finite for kernel in pack_kernels):
            refuse_non_finite(arrays, rows)
        self.stages["run"].run()


def refuse_non_finite(arrays: Sequence[np.ndarray], rows: Sequence[int] | np.ndarray) -> None:
    """Raise DataError if any sample in the arrays holds NaN or an infinity, naming the first by its entry in `rows`."""
    for array in arrays:
        sample_is_finite = np.isfinite(array).all(axis=tuple(range(1, array.ndim)))
        bad_samples = np.flatnonzero(~sample_is_finite).tolist()
        if bad_samples:
            raise DataError(f"sample {rows[bad_samples[0]]} holds NaN, an infinity or a number too large for float32")


class Stage:
    """A list of kernels that are bound to memory, and run in one call into compiled code.

    Args:
        calls: The recorded calls.
        views: The array behind each buffer of those calls.
        tape: The tape that they were recorded on, for its kernels and its thread count.
        groups: The same calls, grouped into chains. By default, each call is a group of its own.

    Attributes:
        program: The compiled kernels, one for each group.
        seconds: While this is set to an array, each run adds every group's time to that group's entry.
    """

    def __init__(
        self,
        calls: Sequence[Call],
        views: Mapping[Buffer, np.ndarray],
        tape: Tape,
        groups: list[list[Call]] | None = None,
    ) -> None:
        """Build the kernels of the recorded `calls`, with `views` giving the array behind each of their buffers.

        `groups` has the same calls in lists, each of which runs as one kernel. By default each call runs alone.
        """
        self.groups = groups or [[call] for call in calls]
        self.views = views
        self.threads = tape.threads
        self.program = machine.Program(self._kernel_for_group(group, tape) for group in self.groups)
        self.seconds: np.ndarray | None = None  # a profiler may set an array, to which each group's time is added

    def _kernel_for_call(self, call: Call) -> object:
        """Return the compiled kernel for one call, with each Buffer among its arguments replaced by its array.

        A Buffer is only a size, without an address. `self.views` has the memory that each one was given.
        """
        arguments = {
            name: self.views[value] if isinstance(value, Buffer) else value for name, value in call.arguments.items()
        }
        return call.kernel(**arguments)

    def _kernel_for_group(self, group: list[Call], tape: Tape) -> object:
        """Return one kernel for a group of calls: that of its only call, or a Chain of them all.

        A Chain takes a few channels at a time through all its kernels, so that their data stays in the cache. For each
        kernel it needs the number of channels, and how many work items (the pieces of a kernel's work that threads
        share) make up one channel. Every call in a chain has these, as `call.channels`.
        """
        if len(group) == 1:
            return self._kernel_for_call(group[0])
        members = [
            (self._kernel_for_call(call), call.channels.count, call.channels.items) for call in group if call.channels
        ]
        return tape.kernels.Chain(members, chains.channels_at_a_time(group))

    def run(self) -> None:
        """Run the stage's kernels in order, if it has any."""
        if self.groups:
            machine.run(self.program, self.threads, self.seconds)  # a profiler may set `seconds` to collect times
