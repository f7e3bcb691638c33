"""Training, from one step to a run that can be stopped and resumed."""

import fnmatch
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from tipe.dataset import Dataset, as_dataset, as_images
from tipe.engine import machine
from tipe.engine.plan import Plan
from tipe.errors import ArgumentError, CorruptError, DataError, FormatError, instance, real, suggest, whole
from tipe.formats import checkpoint as checkpoints
from tipe.graph import Graph
from tipe.model import Model, layout
from tipe.model.head import head_of
from tipe.ops.loss import CrossEntropy, Loss
from tipe.support.files import PathLike
from tipe.training.augment import Augment
from tipe.training.loop import Callback, Loop
from tipe.training.optimizers import Adam, Optimizer
from tipe.training.ranks import ranks_for
from tipe.training.schedule import Schedule
from tipe.training.state import History, Progress, Settings, read_run
from tipe.training.stepper import Outcome, Stepper


class Trainer:
    """Trains `model` in place. The same seed, data and settings give the same bits.

    `freeze` names layers that must not change, by name, prefix or glob; "backbone" is all but the
    head. `clip_norm` bounds the length of the whole gradient. `seed` defaults to the model's.
    With `distributed`, the processes that MPI started share each batch.
    """

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer | None = None,
        *,
        loss: Loss | None = None,
        schedule: Schedule | None = None,
        augment: Augment | None = None,
        clip_norm: float | None = None,
        freeze: str | Iterable[str] = (),
        seed: int | None = None,
        distributed: bool = False,
    ) -> None:
        if not isinstance(model, Model):
            raise ArgumentError(f"expected a tipe.Model to train, found {type(model).__name__}")
        instance("freeze", freeze, Iterable | None, 'layer names, or "backbone"')
        frozen = frozen_tensors(model._graph, [freeze] if isinstance(freeze, str) else list(map(str, freeze or ())))
        seed = model._seed if seed is None else seed
        settings = Settings(optimizer or Adam(), loss or CrossEntropy(), schedule, augment, clip_norm, frozen, seed)
        self._start(model, settings, Progress(), None, distributed)

    def _start(
        self,
        model: Model,
        settings: Settings,
        progress: Progress,
        slots: dict[str, np.ndarray] | None,
        distributed: bool,
    ) -> None:
        self.model = model
        self._stepper = Stepper(model, settings, ranks_for(bool(distributed)), slots)
        self._progress = progress
        self._stopping = False
        self._stepper.ranks.agree(
            {
                "instruction set": machine.instruction_set(),
                **{f"{name} setting": value for name, value in settings.to_json().items()},
                "layers": zlib_ng.crc32(repr(model._graph.nodes).encode()),
                "weights": zlib_ng.crc32(model._graph.values.data),
                "step": progress.step,
            }
        )

    @classmethod
    def resume(cls, path: PathLike, *, distributed: bool = False) -> "Trainer":
        """The trainer that wrote a checkpoint, exactly as it was. `fit` on the same data carries on."""
        saved = checkpoints.read(path, with_slots=True)
        if saved.run is None:
            raise FormatError(f"{path} holds a model but no run to resume; train it anew with Trainer(tipe.load(...))")
        settings, progress = read_run(saved.run, path)
        if tuple(saved.slots) != settings.optimizer._slots:
            raise CorruptError(f"{path} is corrupt: its optimiser needs {settings.optimizer._slots}")
        trainer = cls.__new__(cls)
        trainer._start(Model._of(saved.graph, settings.seed), settings, progress, saved.slots, distributed)
        return trainer

    def save(self, path: PathLike) -> None:
        """Write the model and the whole state of the run, atomically. Among ranks, only the first writes."""
        check_suffix(path)
        if self._stepper.ranks.rank == 0:
            run = {"settings": self._stepper.settings.to_json(), "progress": vars(self._progress)}
            with self.model._engine.lock:
                checkpoints.write(path, self.model._graph, run, self._stepper.slots)

    @property
    def history(self) -> History:
        """For each finished epoch: `epoch`, `loss`, `accuracy`, `lr` and, if validated, `val_loss`, `val_accuracy`."""
        return self._progress.rows()

    @property
    def steps(self) -> int:
        """The number of updates made so far."""
        return self._progress.step

    def step(self, images: Any, labels: Any) -> float:
        """Make one update on one batch, at the optimiser's own rate, and return the mean loss before it."""
        with self.model._engine.lock:
            outcome, plan = self._backpropagate(images, labels)
            self._stepper.update(outcome, plan, self._progress.step, self._stepper.settings.optimizer.lr)
            self._progress.step += 1
        return outcome.loss

    def gradients(self, images: Any, labels: Any) -> dict[str, np.ndarray]:
        """The gradient of a batch's mean loss for each parameter that learns. Nothing is updated."""
        graph, engine = self.model._graph, self.model._engine
        with engine.lock:
            self._backpropagate(images, labels)
            names = [name for name in graph.names("parameter") if name not in self._stepper.settings.frozen]
            return {name: graph.array(name, engine.gradients).copy() for name in names}

    def _backpropagate(self, images: Any, labels: Any) -> tuple[Outcome, Plan]:
        stepper = self._stepper
        arrays = [as_images(x) for x in self.model._inputs([images])]
        if not len(arrays[0]):
            raise DataError("the batch is empty")
        labels = stepper.settings.loss._check(labels, stepper.output_shape)
        if len(labels) != len(arrays[0]):
            raise DataError(f"there are {len(arrays[0]):,} images but {len(labels):,} labels")
        inputs = self.model._batch(arrays, stepper.ranks.part(len(labels)))
        return stepper.gradients(inputs, labels, range(len(labels)), self._progress.step)

    def stop(self) -> None:
        """From a callback: end `fit` after the current step, with a checkpoint if it writes them."""
        self._stopping = True

    def fit(
        self,
        data: Dataset | tuple[Any, Any],
        epochs: int | None = None,
        batch_size: int | None = None,
        *,
        validation: Dataset | tuple[Any, Any] | None = None,
        checkpoint: PathLike | None = None,
        best: PathLike | None = None,
        save_every: float = 60,
        patience: int | None = None,
        on_step: Callback | None = None,
        on_epoch: Callback | None = None,
        progress: bool = True,
    ) -> History:
        """Train until `epochs` are finished in total, and return the history.

        `epochs`, `batch_size` and `patience` default to the run's own, and at first to 1, 64 and none.
        The run is written to `checkpoint` after each epoch, every `save_every` seconds, and on Ctrl-C
        or SIGTERM; the model that does best on `validation` goes to `best`. The run ends early after
        `patience` epochs without a better one. Each callback gets a dict of figures.
        """
        data = as_dataset(data, "the training data")
        validation = None if validation is None else as_dataset(validation, "the validation data")
        state, stepper, model = self._progress, self._stepper, self.model
        plan: dict[str, Any] = {
            "epochs": state.epochs or 1 if epochs is None else whole("epochs", epochs),
            "batch_size": state.batch_size if batch_size is None else whole("batch_size", batch_size),
            "patience": state.patience if patience is None else whole("patience", patience),
            "data": data._fingerprint(),
            "validation": validation and validation._fingerprint(),
        }
        stepper.ranks.agree(plan)
        check_suffix(best)
        for name, callback in [("on_step", on_step), ("on_epoch", on_epoch)]:
            instance(name, callback or print, Callable, "a function")
        if plan["patience"] and not validation:
            raise ArgumentError("patience needs validation data to judge the epochs by")
        check_continuation(state, plan, len(data))
        model._images(data, slice(1))
        if data.classes and not set(data.classes) <= set(model.classes or ()):
            model.classes = data.classes if len(data.classes) == model._output_size else None
        labels = model._labels(data, stepper.job)
        if validation:
            model._images(validation, slice(1))
            model._labels(validation, stepper.job)
        with model._engine.lock:  # a batch too large is refused before anything is written
            model._engine.plan(stepper.job, -(-min(plan["batch_size"], len(data)) // stepper.ranks.size))
        if epochs is not None and epochs <= state.epoch:
            warnings.warn(f"{state.epoch} epochs are finished already, and `epochs` counts them too", stacklevel=2)
            return self.history

        vars(state).update(plan)
        model._graph.metadata[layout.PREPARATION] = layout.preparation_of(data.read(slice(256)))
        self._stopping = False
        verbose, save_every = progress and stepper.ranks.rank == 0, real("save_every", save_every, ends="[]")
        Loop(self, data, labels, validation, checkpoint, best, save_every, on_step, on_epoch, verbose).run()
        return self.history


def check_suffix(path: PathLike | None) -> None:
    if str(path).lower().endswith((".onnx", ".bin")):
        raise ArgumentError(f"a trainer writes only .tipe files; for {path}, use tipe.save(trainer.model, ...)")


def check_continuation(state: Progress, plan: dict[str, Any], samples: int) -> None:
    """Refuse to carry a run on as a different one."""
    if state.data is None:
        return
    for name, what in [("data", "training data"), ("validation", "validation data")]:
        if plan[name] != getattr(state, name):
            raise DataError(
                f"this run was started on different {what}: {getattr(state, name) or 'none'}, "
                f"not {plan[name] or 'none'}. To train its model on other data, start a new run from it"
            )
    if state.position > samples:
        raise CorruptError(f"the run claims to be at sample {state.position} of {samples}")
    if state.position and plan["batch_size"] != state.batch_size:
        raise ArgumentError(f"the batch size cannot change from {state.batch_size} in the middle of an epoch")


def frozen_tensors(graph: Graph, patterns: list[str]) -> tuple[str, ...]:
    """The parameters and statistics of the layers that `patterns` name."""
    learned = set(graph.names("parameter") + graph.names("statistic"))
    layers = {node.name: learned.intersection(node.inputs) for node in graph.nodes}
    parts = {name: {name} for name in learned} | layers
    frozen: set[str] = set()
    for pattern in patterns:
        names = [n for n in parts if n == pattern or n.startswith(f"{pattern}.") or fnmatch.fnmatchcase(n, pattern)]
        if pattern == "backbone" and not names:
            names = list(layers.keys() - {node.name for node in head_of(graph)})
        found = set().union(*(parts[name] for name in names))
        if not found and pattern == "backbone":
            raise ArgumentError("there is no backbone to freeze: the model's only weights are its head's")
        if not found:
            choices = ["backbone", *(name for name, tensors in layers.items() if tensors)]
            raise ArgumentError(
                f"there is no layer with weights to freeze named {pattern!r}; {suggest(pattern, choices)}"
            )
        frozen |= found
    if frozen.issuperset(graph.names("parameter")):
        raise ArgumentError(
            "there is nothing to train: " + ("all is frozen" if frozen else "the model has no parameters")
        )
    return tuple(sorted(frozen))
