"""`BaseSession`: weights in training, with the optimiser's state and the place in the run."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from tipe.data.batches import Batches
from tipe.data.dataset import Dataset
from tipe.engine import machine
from tipe.errors import ArgumentError, CorruptError, DataError
from tipe.support.terminal import note
from tipe.training.loop import FitOptions, Loop, Validator
from tipe.training.profile import Profile
from tipe.training.ranks import ranks_for
from tipe.training.state import LOST, Progress, Settings
from tipe.training.stepper import Stepper, UserFunctions


@dataclass(frozen=True)
class Execution:
    """How steps are run: `distributed` among the processes that MPI started, and with a `profile` of every kernel."""

    distributed: bool = False
    profile: bool = False


class BaseSession:
    """What training by a loss and training by an objective have in common. A subclass makes the stepper.

    Args:
        settings: The optimiser and all else that decides a step.
        progress: How far the run has come.
        execution: How the steps are run.
        slots: The optimiser's state, such as Adam's moments, if the run is resumed.
        functions: The user's own functions, which `settings` holds only the names of.
    """

    def __init__(
        self,
        settings: Settings,
        progress: Progress,
        execution: Execution,
        slots: dict[str, np.ndarray] | None = None,
        functions: UserFunctions | None = None,
    ) -> None:
        """Set up training from where `progress` stands, and check that all MPI ranks start from the same state."""
        self.progress = progress
        self.ranks = ranks_for(execution.distributed)
        self.profile = Profile() if execution.profile else None
        self.functions = functions or UserFunctions()
        self._stepper = self.new_stepper(settings, slots)
        self._loop: Loop | None = None
        if self.ranks.size > 1:
            graph = self._stepper.graph
            self.ranks.agree(
                {
                    "instruction set": machine.instruction_set(),
                    **{f"{name} setting": value for name, value in settings.to_json().items()},
                    "layers": zlib_ng.crc32(repr(graph.nodes).encode()),
                    "weights": graph.digest(),
                    "step": progress.step,
                }
            )

    def new_stepper(self, settings: Settings, slots: dict[str, np.ndarray] | None) -> Stepper:
        """Return the object that computes and applies updates, for those settings and that state of the optimiser."""
        raise NotImplementedError

    @property
    def stepper(self) -> Stepper:
        """The object that computes and applies updates."""
        return self._stepper

    @property
    def settings(self) -> Settings:
        """The optimiser, the loss and all else that decides a step."""
        return self._stepper.settings

    def renew_stepper(self, settings: Settings, slots: dict[str, np.ndarray] | None = None) -> None:
        """Replace the stepper by one for these `settings`. Unless `slots` are given, the optimiser's state is kept."""
        self._stepper = self.new_stepper(settings, slots or self._stepper.slots)

    def stop(self) -> None:
        """Ask a running `fit` to end after its current step."""
        if self._loop:
            self._loop.asked_to_stop = True

    def planned(
        self, data: Dataset | Batches, validation: Dataset | Batches | None, options: FitOptions
    ) -> Progress | None:
        """Return a copy of the run's progress with its epochs, batch size, patience and data filled in.

        The result is None, after a note, if those epochs are finished already. The data is recorded by its fingerprint,
        and is refused if it has changed since training began. LOST replaces the validation data's fingerprint if the
        run's checkpoint is too old for that split to be rebuilt. `position` is above 0 in the middle of an epoch.
        """
        progress = self.progress
        validation_fingerprint = validation.fingerprint() if validation else None
        plan: dict[str, Any] = {
            "epochs": options.epochs or progress.epochs or 1,
            "batch_size": options.batch_size or progress.batch_size,
            "patience": options.patience or progress.patience,
            "data": data.fingerprint(),
            "validation": LOST if progress.validation == LOST else validation_fingerprint,
        }
        self.ranks.agree(plan)  # checks that all MPI processes have the same plan
        planned = replace(progress, **plan)
        if progress.fall and planned.epochs != progress.epochs:  # an adaptive run is now to take just so many
            planned.fall = (progress.fall[0], planned.epochs)
        if planned.patience and not validation:
            raise ArgumentError("patience needs validation data to judge the epochs by")
        if progress.data is not None:
            check_same_data("training data", progress.data, planned.data)
            check_same_data("validation data", progress.validation, planned.validation)
        if progress.position and planned.batch_size != progress.batch_size:
            raise ArgumentError(f"the batch size cannot change from {progress.batch_size} in the middle of an epoch")
        if options.epochs is not None and options.epochs <= progress.epoch:
            note(f"{progress.epoch} epochs are finished already, and `epochs` counts them too")
            return None
        return planned

    def fit_batches(self, data: Batches, validation: Batches | None, options: FitOptions) -> None:
        """Train on a source of batches, until the run's epochs are finished or it is stopped."""
        raise NotImplementedError

    def run_epochs(
        self,
        planned: Progress,
        data: Batches,
        validator: Validator | None,
        options: FitOptions,
        saves_each_epoch: bool = True,
    ) -> None:
        """Take `planned` as the run's progress, and train until its epochs are finished or it is stopped."""
        if data.size is not None and planned.position > data.size:
            raise CorruptError(f"the run claims to be at sample {planned.position} of {data.size}")
        if self.settings.schedule and not self.settings.total_steps and data.count(planned.batch_size) is None:
            raise ArgumentError(
                "a schedule needs the length of the run, but the training data has no len(); "
                "give the Trainer total_steps=, the number of updates in all"
            )
        self.progress = planned
        self._loop = Loop(self.stepper, planned, data, validator, options, saves_each_epoch)
        try:
            self._loop.run()
        finally:
            self._loop = None


def check_same_data(what: str, started_with: str | None, given: str | None) -> None:
    """Refuse data whose fingerprint is not the one that the run was started with."""
    if given != started_with:
        raise DataError(
            f"this run was started on different {what}: {started_with or 'none'}, not {given or 'none'}. "
            "To train its model on other data, start a new run from it"
        )
