"""`Trainer`: training, from one step to a run that can be stopped and resumed."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tipe.augment import Augment, OwnAugment
from tipe.data.dataset import Dataset, as_dataset
from tipe.engine import machine
from tipe.engine.plan import Plan
from tipe.errors import ArgumentError, DataError, check_type
from tipe.formats import check_finite
from tipe.model import Model
from tipe.nn.formula import as_loss
from tipe.ops.loss import Loss
from tipe.support.chunks import ceil_div
from tipe.support.files import PathLike
from tipe.tasks import task_of
from tipe.tasks.feed import Batch
from tipe.tasks.guess import task_for
from tipe.training.loop import Callback, FitOptions, check_suffix, write_run
from tipe.training.optimizers import Adam, Optimizer
from tipe.training.patterns import frozen_tensors, learning_rate_factors
from tipe.training.profile import Profile
from tipe.training.schedule import Schedule
from tipe.training.session import AugmentFunction, Execution, TrainingSession
from tipe.training.state import History, Progress, Settings
from tipe.training.stepper import Outcome


class Trainer:
    """Trains a model in place. The same seed, data and settings give the same bits.

    Args:
        model: The model to train.
        optimizer: The update rule and its learning rate. The default is `Adam()`.
        loss: What to minimise: a loss such as `CrossEntropy()`, or a function of two symbols, the output and the
            target. The default is that of the task.
        schedule: How the learning rate changes during `fit`. By default it is constant.
        augment: An `Augment`, or a function `(images, targets, random) -> (images, targets)`.
        clip_norm: The greatest length of the whole gradient.
        freeze: The layers that must not change, by name, prefix or glob. "backbone" is all but the head.
        seed: Decides shuffling, dropout and augmentation. The default is the model's.
        distributed: Whether the processes that MPI started share each batch.
        profile: Whether to time every kernel, for `Trainer.profile`.
        rates: A factor on the learning rate for layers, which are named as in `freeze`: `{"backbone": 0.1}`.
        views: How many fixed augmented versions there are of each image. `fit` then runs a frozen start of the network
            once for each, and not once an epoch. Without an `augment` it does so anyway.
        precision: "fp32"; or "bf16", with which large products round their operands, where the processor gains by it.

    Example:
        >>> model = tipe.Model([nn.Flatten(), nn.Dense(2)], (1, 4, 4))
        >>> images, labels = np.zeros((8, 1, 4, 4), np.float32), np.arange(8) % 2
        >>> history = tipe.Trainer(model, tipe.Adam(1e-3)).fit((images, labels), epochs=2, progress=False)
        >>> [row["epoch"] for row in history]
        [1, 2]
    """

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer | None = None,
        *,
        loss: Loss | Callable[..., Any] | None = None,
        schedule: Schedule | None = None,
        augment: Augment | Callable[..., Any] | None = None,
        clip_norm: float | None = None,
        freeze: str | Iterable[str] = (),
        seed: int | None = None,
        distributed: bool = False,
        profile: bool = False,
        rates: Mapping[str, float] | None = None,
        views: int | None = None,
        precision: str = machine.FLOAT32,
    ) -> None:
        """Check the arguments, which the class's docstring describes, and start a training session at step 0."""
        if not isinstance(model, Model):
            raise ArgumentError(f"expected a tipe.Model to train, found {type(model).__name__}")
        check_type("freeze", freeze, Iterable | None, 'layer names, or "backbone"')
        check_type("rates", rates, Mapping | None, 'factors by layer name, as in {"backbone": 0.1}')
        network = model.network
        patterns = [freeze] if isinstance(freeze, str) else [str(name) for name in (() if freeze is None else freeze)]
        augment_function = None
        stored_augment: Augment | OwnAugment | None
        if augment is None or isinstance(augment, Augment):
            stored_augment = augment
        else:
            augment_function = checked_augment(augment)
            # A checkpoint holds no code, so the settings keep only the function's name.
            stored_augment = OwnAugment(getattr(augment, "__name__", type(augment).__name__))
        settings = Settings(
            optimizer=Adam() if optimizer is None else optimizer,
            loss=task_of(network).objective.default_loss() if loss is None else as_loss(loss, network.output_shape),
            schedule=schedule,
            augment=stored_augment,
            clip_norm=clip_norm,
            frozen=frozen_tensors(network.graph, patterns),
            seed=network.seed if seed is None else seed,
            rates=learning_rate_factors(network.graph, rates or {}),
            views=views,
            precision=precision,
        )
        execution = checked_execution(distributed, profile)
        self.model = model
        self.session = TrainingSession(network, settings, Progress(), execution, None, augment_function)  # internal
        # If it was not, the first `fit` takes the default loss of the data's task.
        self._loss_was_chosen = loss is not None

    @classmethod
    def resume(
        cls,
        path: PathLike,
        *,
        distributed: bool = False,
        augment: Callable[..., Any] | None = None,
        profile: bool = False,
    ) -> "Trainer":
        """Return the trainer that wrote a checkpoint, exactly as it was. `fit` on the same data carries on.

        Args:
            path: A file that `fit` or `save` wrote.
            distributed: Whether the processes that MPI started share each batch.
            augment: The augmentation function that it was trained with, if any, since a checkpoint holds no code.
            profile: Whether to time every kernel.

        Returns:
            A trainer, whose `model` is the one in the file.
        """
        augment_function = None if augment is None else checked_augment(augment)
        trainer = cls.__new__(cls)
        trainer.session = TrainingSession.resume(path, checked_execution(distributed, profile), augment_function)
        trainer.model = Model.of(trainer.session.network)
        # So that `fit` keeps the checkpoint's loss, and does not take the task's default.
        trainer._loss_was_chosen = True
        return trainer

    def save(self, path: PathLike) -> None:
        """Write the model and the whole state of the run, atomically. Among MPI ranks, only the first writes.

        Args:
            path: The .tipe file to write.
        """
        check_suffix(path)
        check_finite(self.model, path)
        write_run(path, self.session.stepper, self.session.progress)

    @property
    def history(self) -> History:
        """A dict for each finished epoch: `epoch`, `loss`, `accuracy`, `lr` and, if validated, `val_` metrics."""
        return self.session.progress.rows()

    @property
    def best_epoch(self) -> int | None:
        """The epoch whose model `fit` writes to `best`. None without validation data."""
        return self.session.progress.best_epoch()

    @property
    def steps(self) -> int:
        """The number of updates made so far."""
        return self.session.progress.step

    @property
    def lr(self) -> float:
        """The optimiser's learning rate, which a schedule multiplies. It can be set between steps or in a callback."""
        return self.session.settings.optimizer.lr

    @lr.setter
    def lr(self, learning_rate: float) -> None:
        """Set the learning rate for the following steps. The optimiser's state is kept."""
        stepper = self.session.stepper
        optimizer = replace(stepper.settings.optimizer, lr=learning_rate)  # type: ignore[type-var]
        stepper.settings = replace(stepper.settings, optimizer=optimizer)

    @property
    def profile(self) -> Profile | None:
        """With `profile=True`, the time and GFLOP/s of each layer and pass, to print."""
        return self.session.profile

    def step(self, images: ArrayLike, labels: ArrayLike) -> float:
        """Make one update on one batch, at the learning rate `lr`.

        Args:
            images: The batch's inputs; a list of arrays, for a model with several.
            labels: A class number or a row of targets for each.

        Returns:
            The batch's mean loss before the update.
        """
        network = self.model.network
        progress = self.session.progress
        with network.engine.lock:
            outcome, plan = self._backpropagate(images, labels)
            self.session.stepper.update(outcome, plan, progress.step, self.lr)
            progress.step += 1
            # A temperature, thresholds or detector of unfamiliar images was fitted to the old weights.
            network.drop_calibration()
        return outcome.loss

    def gradients(self, images: ArrayLike, labels: ArrayLike) -> dict[str, np.ndarray]:
        """Compute the gradient of a batch's mean loss. Nothing is updated.

        Args:
            images: The batch's inputs; a list of arrays, for a model with several.
            labels: A class number or a row of targets for each.

        Returns:
            The gradient of each parameter that is not frozen, by name.
        """
        graph = self.model.network.graph
        engine = self.model.network.engine
        gradients = {}
        with engine.lock:
            self._backpropagate(images, labels)
            for name in graph.names("parameter"):
                # `live` names the tensors that are trained.
                if name in self.session.stepper.live:
                    gradients[name] = graph.array(name, engine.gradients).copy()
                elif name not in self.session.settings.frozen:  # the loss does not depend on it
                    gradients[name] = np.zeros_like(graph.array(name))
        return gradients

    def _backpropagate(self, images: ArrayLike, labels: ArrayLike) -> tuple[Outcome, Plan]:
        """Check a batch that the user gave, and fill the gradient buffer from it.

        Return an `Outcome` (the mean loss and the number of correct predictions) and the compiled pass that ran, for
        `Stepper.update`. Under MPI, every rank is given the whole batch and runs its own share.
        """
        stepper = self.session.stepper
        network = self.model.network
        step = self.session.progress.step
        arrays = network.arrays_of((images,))
        count = len(arrays[0])
        if not count:
            raise DataError("the batch is empty")
        loss = stepper.settings.loss
        checked_labels = loss.checked(labels, network.output_shape)
        if len(checked_labels) != count:
            raise DataError(f"there are {count:,} images but {len(checked_labels):,} labels")
        if step == 0:
            # This warns if one rank's share of the batch is too small for BatchNorm.
            stepper.check_batch(ceil_div(count, stepper.ranks.size))
        share = stepper.ranks.part(count)
        batch = Batch.of(network.batch(arrays, share), checked_labels, share, loss, network.output_size)
        return stepper.gradients(batch, np.arange(count), step)  # the sample numbers are those of the whole batch

    def stop(self) -> None:
        """End `fit` after the current step, with a checkpoint if it writes them. Call this from a callback."""
        self.session.stop()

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
        """Train for whole epochs. A new run gives the model the data's task, class names and preparation.

        Args:
            data: A `Dataset`, or (images, labels).
            epochs: How many are to be finished in total, counting earlier calls. The default is the run's own, or 1.
            batch_size: The default is the run's own; at first it is 64, or 16 for masks and boxes.
            validation: Data to measure the model on after each epoch.
            checkpoint: A .tipe file for the whole run. It is written after each epoch, every `save_every` seconds, and
                on Ctrl-C or SIGTERM.
            best: A .tipe file for the model that does best on `validation`; or for the latest, without any.
            save_every: The seconds between two checkpoints within an epoch.
            patience: End the run after this many epochs without a better validation result.
            on_step: A function that is called after each step, with a dict of its `step`, `epoch`, `loss`, `accuracy`
                and `lr`.
            on_epoch: A function that is called after each epoch, with its row of the history.
            progress: Whether to show a progress bar, and a line for each epoch.

        Returns:
            The `history`.
        """
        data = as_dataset(data, "the training data")
        validation = None if validation is None else as_dataset(validation, "the validation data")
        check_type("progress", progress, bool | int | np.bool_ | None, "True or False")
        options = FitOptions(epochs, batch_size, patience, checkpoint, best, save_every, on_step, on_epoch, progress)
        session = self.session
        # `progress.data` is the training data's fingerprint, which the first `fit` sets.
        has_begun = session.progress.data is not None
        # None leaves the loss to the task, which is guessed from the data and the model.
        loss = session.settings.loss if self._loss_was_chosen or has_begun else None
        session.fit(task_for(data, self.model.network, loss), loss, data, validation, options)
        return self.history


def checked_augment(function: Any) -> AugmentFunction:
    """Return the function, if it can be called with images, targets and a random generator."""
    try:
        inspect.signature(function).bind("images", "targets", "random")
    except (TypeError, ValueError):
        expected = "a tipe.Augment, or a function (images, targets, random) -> (images, targets)"
        raise ArgumentError(f"augment must be {expected}, not {function!r:.80}") from None
    return function


def checked_execution(distributed: object, profile: object) -> Execution:
    """Return the two switches as an `Execution`, if they are truth values."""
    for name, value in [("distributed", distributed), ("profile", profile)]:
        check_type(name, value, bool | int | np.bool_ | None, "True or False")
    return Execution(bool(distributed), bool(profile))
