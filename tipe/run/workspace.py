"""`Workspace`: the folder that a run has claimed, as all its MPI ranks share it. Only the first writes and speaks."""

import contextlib
import json
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tipe.errors import ArgumentError, TipeError
from tipe.run import folder as run_folder
from tipe.run.request import Request
from tipe.support.run_files import GIVEN_SETTINGS, LAST, WORK
from tipe.support.terminal import print_error, say
from tipe.training.feature_cache import FeatureStore
from tipe.training.ranks import Ranks, ranks_for

HEAD_START_SECONDS = 2  # of the first rank, so that an error which all the ranks have is reported only once


@dataclass(frozen=True)
class Workspace:
    """Where a run writes.

    Attributes:
        final_folder: The folder that the user named.
        folder: The one to write to. Under --overwrite it is a sub-folder of the final one, until the run is complete.
        ranks: The processes of the run. There is one, without MPI.
        store: The features that frozen layers have computed so far.
        verbose: Whether this process reports progress.
    """

    final_folder: Path
    folder: Path
    ranks: Ranks
    store: FeatureStore
    verbose: bool

    @property
    def is_writer(self) -> bool:
        """Whether this is the process that writes the run's files."""
        return self.ranks.rank == 0

    def in_precision(self, precision: str) -> "Workspace":
        """Return the workspace whose frozen layers compute in the run's precision."""
        return replace(self, store=self.store.in_precision(precision))

    def say(self, text: str) -> None:
        """Print a line of progress, if this process reports any."""
        if self.verbose:
            say(text)

    def wait_for_all(self) -> None:
        """Return once every rank has come here."""
        self.ranks.gather(None)

    @contextlib.contextmanager
    def writer_first(self) -> Iterator[None]:
        """Run a block on the first MPI rank before the others, so that they can read whatever it has cached on disk."""
        if not self.is_writer:
            self.wait_for_all()
        yield
        if self.is_writer:
            self.wait_for_all()

    def has(self, name: str) -> bool:
        """Return whether the run has that file. All the ranks get the first one's answer."""
        return bool(self.ranks.gather((self.folder / name).exists())[0])

    def write_arrays(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        """Write arrays as the .npz file of that name."""
        if self.is_writer:
            run_folder.write_arrays(self.folder / name, dict(arrays))

    def write_table(self, name: str, rows: Sequence[Mapping[str, object]]) -> None:
        """Write rows as the CSV file of that name."""
        if self.is_writer:
            run_folder.write_table(self.folder / name, rows)

    def begin(self, request: Request) -> None:
        """Store the settings, from which a run can be resumed even before its first checkpoint.

        A model that was built in Python cannot be stored, so `is_built` records that it must be given again.
        """
        if not self.is_writer:
            return
        if not request.resume:
            run_folder.clear(self.folder)  # an earlier run with --overwrite may have left unfinished files here
        stored = {"given": request.settings, "is_built": request.model_object is not None}
        run_folder.write_text(self.folder / GIVEN_SETTINGS, json.dumps(stored))


@contextlib.contextmanager
def opened_workspace(request: Request) -> Iterator[Workspace]:
    """Claim the run's folder for a block. If the block ends without an error, its files are then put in place.

    Under MPI, the first rank locks the folder and tells the others its name. `folder` is where the run writes. Under
    --overwrite that is a sub-folder of `final_folder`, so that the old run stays whole until the new one is complete.
    """
    ranks = ranks_for(request.execution.distributed)
    with ending_all_on_error(ranks), contextlib.ExitStack() as stack:
        names = None
        if ranks.rank == 0:
            if request.out and not request.resume:
                run_folder.check_apart_from_data(request.out, request.settings.get("data"))
            folders = stack.enter_context(run_folder.claimed(request.out, request.resume, request.overwrite))
            names = [str(folder) for folder in folders]
        else:
            stack.enter_context(warnings.catch_warnings(action="ignore"))  # the first rank gives the same notes
        final_folder, folder = map(Path, ranks.gather(names)[0])
        verbose = request.progress and ranks.rank == 0
        store = FeatureStore(folder / WORK / f"features-{ranks.rank}.sqlite", ranks, verbose)
        workspace = Workspace(final_folder, folder, ranks, store, verbose)
        with leaving_a_way_to_resume(workspace, request):
            yield workspace
            workspace.wait_for_all()
            if workspace.is_writer:
                run_folder.put_in_place(final_folder, folder)
            workspace.wait_for_all()


@contextlib.contextmanager
def ending_all_on_error(ranks: Ranks) -> Iterator[None]:
    """End all the ranks if one fails. Otherwise its caller might catch the error, and leave the others waiting."""
    try:
        yield
    except (TipeError, MemoryError, OSError) as error:
        if ranks.size > 1:
            # The first rank gets a head start, so that an error which all the ranks have is printed only once.
            time.sleep(HEAD_START_SECONDS if ranks.rank else 0)
            print_error(f"rank {ranks.rank}: {str(error) or 'out of memory'}")
            ranks.abort(1)
        raise


@contextlib.contextmanager
def leaving_a_way_to_resume(workspace: Workspace, request: Request) -> Iterator[None]:
    """Print the command that resumes a run if the block is interrupted, and clean up after a TipeError.

    After such an error, a new run without a checkpoint has its files removed. They are kept if they include costly work
    (cached features or finished cross-validation folds), unless the error is in the arguments.
    """
    folder = workspace.folder
    had_begun = run_folder.can_resume(folder)
    options = ["--distributed"] if request.execution.distributed else []
    resume_command = run_folder.resume_command(workspace.final_folder, *options)
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if run_folder.can_resume(folder):
            workspace.say(f"Stopped. To carry on:\n  {resume_command}")
        raise
    except TipeError as error:
        # Never remove a run that was there before this call, or that has a checkpoint. Only the first MPI rank removes.
        if had_begun or not workspace.is_writer or (folder / LAST).exists():
            raise
        if isinstance(error, ArgumentError) or not run_folder.has_costly_work(folder):
            run_folder.clear(folder)
        else:
            workspace.say(f"The finished folds and features are kept. To carry on:\n  {resume_command}")
        raise
