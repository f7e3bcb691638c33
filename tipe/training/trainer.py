"""Training, from one step to a run that can be stopped and resumed."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from tipe.augment import Augment, OwnAugment
from tipe.data.dataset import Dataset, as_dataset
from tipe.engine import machine
from tipe.engine.plan import Plan
from tipe.errors import ArgumentError, CorruptError, DataError, FormatError, instance, real, whole
from tipe.formats import SUFFIXES, check_finite
from tipe.formats import checkpoint as checkpoints
from tipe.model import Model
from tipe.network import Network
from tipe.nn.formula import as_loss
from tipe.ops.loss import Loss
from tipe.support.chunks import ceil_div
from tipe.support.files import PathLike, as_path
from tipe.support.terminal import note
from tipe.tasks import task_of
from tipe.tasks.feed import Batch, Feed, ImageFeed
from tipe.tasks.guess import task_for
from tipe.training import feature_cache
from tipe.training.loop import Callback, Loop, write_run
from tipe.training.optimizers import Adam, Optimizer
from tipe.training.patterns import frozen_tensors, tensor_rates
from tipe.training.profile import Profile
from tipe.training.ranks import ranks_for
from tipe.training.schedule import Schedule
from tipe.training.state import LOST, History, Progress, Settings, read_run
from tipe.training.stepper import Outcome, Stepper

Function = Callable[..., Any]


class Trainer:
    """Trains `model` in place. The same seed, data and settings give the same bits.

    `loss` defaults to the task's, and may be a function of two symbols, the output and the target.
    `augment` may be a function `(images, targets, random) -> (images, targets)`.
    `freeze` names layers that must not change, by name, prefix or glob; "backbone" is all but the
    head. `rates` gives layers, named likewise, a factor on the learning rate. `fit` runs a frozen start of the
    network once for each image; with an `Augment`, only if `views` fixes how many versions of an image there are.
    `clip_norm` bounds the length of the whole gradient. `seed` defaults to the model's.
    With `precision="bf16"`, a step's large products round their operands to bfloat16, where the processor can.
    With `distributed`, the processes that MPI started share each batch. With `profile`, every kernel is timed.
    """

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer | None = None,
        *,
        loss: Loss | Function | None = None,
        schedule: Schedule | None = None,
        augment: Augment | Function | None = None,
        clip_norm: float | None = None,
        freeze: str | Iterable[str] = (),
        seed: int | None = None,
        distributed: bool = False,
        profile: bool = False,
        rates: Mapping[str, float] | None = None,
        views: int | None = None,
        precision: str = machine.FLOAT32,
    ) -> None:
        if not isinstance(model, Model):
            raise ArgumentError(f"expected a tipe.Model to train, found {type(model).__name__}")
        instance("freeze", freeze, Iterable | None, 'layer names, or "backbone"')
        instance("rates", rates, Mapping | None, 'factors by layer name, as in {"backbone": 0.1}')
        patterns = [freeze] if isinstance(freeze, str) else [] if freeze is None else list(map(str, freeze))
        own = None if augment is None or isinstance(augment, Augment) else checked_augment(augment)
        self._loss_is_given, task = loss is not None, task_of(model.network)
        settings = Settings(
            Adam() if optimizer is None else optimizer,
            task.default_loss() if loss is None else as_loss(loss, task.shape),
            schedule,
            OwnAugment(getattr(own, "__name__", type(own).__name__)) if own else augment,  # type: ignore[arg-type]
            clip_norm,
            frozen_tensors(model.network.graph, patterns),
            model.network.seed if seed is None else seed,
            tensor_rates(model.network.graph, rates or {}),
            views,
            precision,
        )
        self._start(model, settings, Progress(), None, own, distributed, profile)

    def _start(
        self,
        model: Model,
        settings: Settings,
        progress: Progress,
        slots: dict[str, np.ndarray] | None,
        own_augment: Function | None,
        distributed: bool,
        profile: bool,
    ) -> None:
        for name, flag in [("distributed", distributed), ("profile", profile)]:
            instance(name, flag, bool | int | np.bool_ | None, "True or False")
        if machine.usable(settings.precision) != settings.precision:
            note("bf16 is faster only on AMD's Zen 4 or later, and on Xeons with AMX, so the run is in float32")
        self.model, self.state, self._own_augment = model, progress, own_augment
        self._loop: Loop | None = None
        self.store: feature_cache.FeatureStore | None = None  # internal, as `state` and `stepper` are
        ranks = ranks_for(bool(distributed))
        self.stepper = Stepper(model.network, settings, ranks, slots, own_augment, Profile() if profile else None)
        ranks.agree(
            {
                "instruction set": machine.instruction_set(),
                **{f"{name} setting": value for name, value in settings.to_json().items()},
                "layers": zlib_ng.crc32(repr(model.network.graph.nodes).encode()),
                "weights": zlib_ng.crc32(model.network.graph.values.data),
                "step": progress.step,
            }
        )

    def _renew(self, **changes: Any) -> Stepper:
        """A stepper for the model as it now is, with the optimiser's state."""
        old = self.stepper
        settings = replace(old.settings, **changes)
        self.stepper = Stepper(self.model.network, settings, old.ranks, old.slots, self._own_augment, old.profile)
        return self.stepper

    @classmethod
    def resume(
        cls, path: PathLike, *, distributed: bool = False, augment: Function | None = None, profile: bool = False
    ) -> "Trainer":
        """The trainer that wrote a checkpoint, exactly as it was. `fit` on the same data carries on.

        A checkpoint holds no code, so an `augment` function of your own must be given again.
        """
        saved = checkpoints.read(path, with_slots=True)
        if saved.run is None:
            raise FormatError(f"{path} holds a model but no run to resume; train it anew with Trainer(tipe.load(...))")
        settings, progress = read_run(saved.run, path)
        if tuple(saved.slots) != settings.optimizer.slots:
            raise CorruptError(f"{path} is corrupt: its optimiser needs {settings.optimizer.slots}")
        if isinstance(settings.augment, OwnAugment) and augment is None:
            raise ArgumentError(f"{path} was trained with the function {settings.augment.name!r}; give it as augment=")
        if augment is not None and not isinstance(settings.augment, OwnAugment):
            raise ArgumentError(f"{path} was not trained with a function of your own, so it takes no augment=")
        trainer, own = cls.__new__(cls), None if augment is None else checked_augment(augment)
        trainer._loss_is_given = True
        trainer._start(Model.of(saved.graph, settings.seed), settings, progress, saved.slots, own, distributed, profile)
        return trainer

    def save(self, path: PathLike) -> None:
        """Write the model and the whole state of the run, atomically. Among ranks, only the first writes."""
        check_suffix(as_path(path))
        check_finite(self.model, path)
        write_run(path, self._current, self.state)

    @property
    def _current(self) -> Stepper:
        """Another trainer's `fit` may have given the model new last layers."""
        return self.stepper if self.stepper.engine is self.model.network.engine else self._renew()

    @property
    def history(self) -> History:
        """For each finished epoch: `epoch`, `loss`, `accuracy`, `lr` and, if validated, `val_` figures."""
        return self.state.rows()

    @property
    def best_epoch(self) -> int | None:
        """The epoch whose model `fit` writes to `best`; None without validation data."""
        return self.state.best_epoch()

    @property
    def steps(self) -> int:
        """The number of updates made so far."""
        return self.state.step

    @property
    def lr(self) -> float:
        """The optimiser's rate, which a schedule multiplies. It can be set between steps, and in a callback."""
        return self.stepper.settings.optimizer.lr

    @lr.setter
    def lr(self, rate: float) -> None:
        settings = self.stepper.settings
        self.stepper.settings = replace(settings, optimizer=replace(settings.optimizer, lr=rate))  # type: ignore[type-var]

    @property
    def profile(self) -> Profile | None:
        """With `profile=True`: time and GFLOP/s by layer and pass, to print."""
        return self.stepper.profile

    def step(self, images: Any, labels: Any) -> float:
        """Make one update on one batch, at the rate `lr`, and return the mean loss before it."""
        with self.model.network.engine.lock:
            outcome, plan = self._backpropagate(images, labels)
            self.stepper.update(outcome, plan, self.state.step, self.lr)
            self.state.step += 1
            self.model.network.forget_fit()
        return outcome.loss

    def gradients(self, images: Any, labels: Any) -> dict[str, np.ndarray]:
        """The gradient of a batch's mean loss for each parameter that learns. Nothing is updated."""
        graph, engine = self.model.network.graph, self.model.network.engine
        with engine.lock:
            self._backpropagate(images, labels)
            names = [name for name in graph.names("parameter") if name not in self.stepper.settings.frozen]
            found = {name: graph.array(name, engine.gradients) for name in names}
            return {name: x.copy() if name in self.stepper.live else np.zeros_like(x) for name, x in found.items()}

    def _backpropagate(self, images: Any, labels: Any) -> tuple[Outcome, Plan]:
        stepper, network = self._current, self.model.network
        arrays = network.arrays_of((images,))
        if not len(arrays[0]):
            raise DataError("the batch is empty")
        labels = stepper.settings.loss.checked(labels, stepper.task.shape)
        if len(labels) != len(arrays[0]):
            raise DataError(f"there are {len(arrays[0]):,} images but {len(labels):,} labels")
        if not self.state.step:
            stepper.check_batch(ceil_div(len(labels), stepper.ranks.size))
        part = stepper.ranks.part(len(labels))
        batch = Batch.of(network.batch(arrays, part), labels, part, stepper.settings.loss, network.output_size)
        return stepper.gradients(batch, np.arange(len(labels)), self.state.step)

    def stop(self) -> None:
        """From a callback: end `fit` after the current step, with a checkpoint if it writes them."""
        if self._loop:
            self._loop.asked_to_stop = True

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

        `epochs`, `batch_size` and `patience` default to the run's own, and at first to 1, 64 (or 16 patches) and none.
        The run is written to `checkpoint` after each epoch, every `save_every` seconds, and on Ctrl-C
        or SIGTERM; the model that does best on `validation` goes to `best`. The run ends early after
        `patience` epochs without a better one. Each callback gets a dict of figures.

        A new run gives the model the data's task, class names and preparation.
        """
        data = as_dataset(data, "the training data")
        validation = None if validation is None else as_dataset(validation, "the validation data")
        state, model, ranks = self.state, self.model, self.stepper.ranks
        take_over_split(state, model.network, data, validation)
        if state.validation == LOST:
            validation = patience = None
        plan: dict[str, Any] = {
            "epochs": state.epochs or 1 if epochs is None else whole("epochs", epochs),
            "batch_size": state.batch_size if batch_size is None else whole("batch_size", batch_size),
            "patience": state.patience if patience is None else whole("patience", patience),
            "data": data.fingerprint(),
            "validation": LOST if state.validation == LOST else validation and validation.fingerprint(),
        }
        ranks.agree(plan)
        for path in (checkpoint, best):
            if path is not None:
                check_suffix(as_path(path))
        for name, callback in [("on_step", on_step), ("on_epoch", on_epoch)]:
            instance(name, callback, Callable | None, "a function")
        instance("progress", progress, bool | int | np.bool_ | None, "True or False")
        real("save_every", save_every, ends="[]")
        if plan["patience"] and not validation:
            raise ArgumentError("patience needs validation data to judge the epochs by")
        check_continuation(state, plan)
        if epochs is not None and epochs <= state.epoch:
            note(f"{state.epoch} epochs are finished already, and `epochs` counts them too")
            return self.history

        loss = self.stepper.settings.loss
        feed = adopt(model.network, data, loss if self._loss_is_given or state.data else None, is_new=not state.data)
        stepper = self._renew(loss=feed.loss)
        feed = feed.for_training(stepper.settings.seed)
        if state.position > len(feed):
            raise CorruptError(f"the run claims to be at sample {state.position} of {len(feed)}")
        checks = stepper.task.feed(validation, feed.loss.unweighted()[0]).for_validation() if validation else None
        if batch_size is None and state.data is None:
            plan["batch_size"] = feed.batch_size
        own_part = ceil_div(min(plan["batch_size"], len(feed)), ranks.size)
        stepper.check_batch(own_part)
        verbose = progress and ranks.rank == 0
        feed, checks = self._cached(feed, checks, verbose)
        with model.network.engine.lock:  # a batch too large is refused before anything is written
            model.network.engine.plan(replace(stepper.job, inputs=feed.given), own_part)
        for name, value in plan.items():
            setattr(state, name, value)
        self._loop = Loop(stepper, state, feed, checks, checkpoint, best, save_every, on_step, on_epoch, verbose)
        try:
            self._loop.run()
        finally:
            self._loop = None
        return self.history

    def _cached(self, feed: Feed, checks: Feed | None, verbose: bool) -> tuple[Feed, Feed | None]:
        """The feeds with the frozen layers run already, where that can be done."""
        stepper, settings = self.stepper, self.stepper.settings
        names = feature_cache.frontier(stepper.graph, stepper.live, stepper.judged)
        views = settings.views if settings.augment else 1
        if not (names and views and isinstance(feed, ImageFeed)) or self._own_augment:
            return feed, checks
        if feature_cache.cache_bytes(feed, names, views) > feature_cache.MOST_BYTES:
            return feed, checks
        layers = self.store or feature_cache.FrozenLayers(stepper.ranks, verbose)
        cached = feature_cache.CachedFeed(
            feed, names, layers, views, stepper.change, settings.seed, stepper.moves_targets
        )
        return cached, feature_cache.CachedFeed(checks, names, layers) if isinstance(checks, ImageFeed) else checks


def checked_augment(function: Any) -> Function:
    try:
        inspect.signature(function).bind("images", "targets", "random")
    except (TypeError, ValueError):
        expected = "a tipe.Augment, or a function (images, targets, random) -> (images, targets)"
        raise ArgumentError(f"augment must be {expected}, not {function!r:.80}") from None
    return function


def adopt(network: Network, data: Dataset, loss: Loss | None, is_new: bool) -> Feed:
    """Give the network the data's task, classes and preparation. The feed has the loss to train with.

    In a new run, the task may add the last layers that it needs. It does not if the user has chosen the loss and the
    data names no task: they have then built the model for that loss.
    """
    graph, task = network.graph, task_for(data, network, loss)(network)
    before = graph.details
    try:
        task.adopt(data)
        feed = task.feed(data, loss or task.default_loss())
        feed.loss.target_shapes(task.shape)  # which refuses an output that the loss cannot take
    except BaseException:
        for name, value in before.items():
            setattr(graph, name, value)
        raise
    graph.task = task.name
    network.forget_fit()
    if is_new:
        network.remember(data)
    if not is_new or (loss and data.task != task.name):
        return feed
    adapted, loss = task.adapted(feed)
    if adapted is not graph:
        network.extend(adapted)
    return task_of(network).feed(data, loss)


def check_suffix(path: PathLike) -> None:
    if as_path(path).suffix.lower() in set(SUFFIXES) - {".tipe"}:
        raise ArgumentError(f"a trainer writes only .tipe files; for {path}, use tipe.save(trainer.model, ...)")


def take_over_split(state: Progress, network: Network, data: Dataset, validation: Dataset | None) -> None:
    """Let a run of format 3 or earlier go on with another split of the same files, since it stored none."""
    if not state.split_may_differ or state.data is None:
        return
    is_from_files = data.hashes is not None and (network.knows(data) or not network.trained_on.is_complete)
    if not is_from_files or set(data.classes or ()) - set(network.graph.classes or data.classes or ()):
        return  # `check_continuation` refuses it, unless it is the very same
    state.split_may_differ = False
    if data.fingerprint() != state.data:
        note(
            "this run was started by an earlier release, whose split of the data cannot be rebuilt. It goes on from "
            "its weights and its step, and reports no metric on images that it may have been trained on"
        )
        state.data = data.fingerprint()
        state.position = min(state.position, len(data) - 1) if data.is_uniform else 0
        network.remember(data)
    if (validation and validation.fingerprint()) != state.validation:
        if state.validation:
            note("the run's validation images cannot be rebuilt, so it goes on without any, and keeps its last epoch")
        state.validation, state.patience, state.merits = LOST, None, ()


def check_continuation(state: Progress, plan: dict[str, Any]) -> None:
    """Refuse to carry a run on as a different one."""
    if state.data is None:
        return
    for name, what in [("data", "training data"), ("validation", "validation data")]:
        if plan[name] != getattr(state, name):
            raise DataError(
                f"this run was started on different {what}: {getattr(state, name) or 'none'}, "
                f"not {plan[name] or 'none'}. To train its model on other data, start a new run from it"
            )
    if state.position and plan["batch_size"] != state.batch_size:
        raise ArgumentError(f"the batch size cannot change from {state.batch_size} in the middle of an epoch")
