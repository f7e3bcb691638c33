"""Lets the processes that train one model together share each batch and exchange results.

As in MPI, a "rank" is one of those processes, or its number from 0. `Ranks` is the usual case of a single process, and
`MpiRanks` is for several that a launcher such as mpiexec started.
"""

import functools
import json
import os
import sys
import time
from collections.abc import Mapping
from types import TracebackType
from typing import Any

import numpy as np

from tipe.errors import ArgumentError, TipeError
from tipe.support import system
from tipe.support.threads import get_num_threads, requested_threads, set_num_threads

# The environment variables in which a launcher gives the number of processes that it started.
PROCESS_COUNT_VARIABLES = (
    "PMI_SIZE",  # MPICH and Intel MPI
    "OMPI_COMM_WORLD_SIZE",  # Open MPI
    "SLURM_STEP_NUM_TASKS",  # Slurm's srun
)
SECONDS_BEFORE_ABORT = 0.5  # lets the launcher pass on what the ranks have printed


def launched_together() -> bool:
    """Return whether this process is one of several that a launcher, such as mpiexec or srun, started."""
    return any(os.environ.get(name, "1") != "1" for name in PROCESS_COUNT_VARIABLES)


class Ranks:
    """A group of training processes that has only this one in it, so that exchanging results takes no work.

    Every rank must call `sum`, `gather` and `agree` at the same point, since each waits there for the others.

    Attributes:
        rank: This process's number, from 0.
        size: The number of processes.
    """

    rank = 0
    size = 1

    def part(self, count: int) -> slice:
        """Return the slice of `count` samples that this rank works on. It may be empty."""
        start = count * self.rank // self.size
        stop = count * (self.rank + 1) // self.size
        return slice(start, stop)

    def sum(self, array: np.ndarray) -> None:
        """Replace `array`, in place, with its sum over all ranks. With one rank, there is nothing to do."""

    def gather(self, value: object) -> list[Any]:
        """Return every rank's `value`, in the order of the ranks. It may be anything that JSON can hold."""
        return [value]

    def agree(self, facts: Mapping[str, object]) -> None:
        """Raise an ArgumentError that names the first difference, unless every rank has the same `facts` as rank 0."""
        first_facts, *later_facts = self.gather(facts)
        for rank, other_facts in enumerate(later_facts, 1):
            for name, value in first_facts.items():
                if other_facts.get(name) != value:
                    raise ArgumentError(
                        f"the ranks differ in their {name}: rank 0 has {value!r:.300}, "
                        f"but rank {rank} has {other_facts.get(name)!r:.300}"
                    )

    def abort(self, status: int) -> None:
        """End all ranks after a failure, so that none waits for this one for ever. With one rank, do nothing."""


class MpiRanks(Ranks):
    """The group of processes in MPI_COMM_WORLD.

    Creating it starts MPI, divides each host's cores among its ranks, and makes an uncaught exception end all ranks.

    Raises:
        TipeError: mpi4py or MPI is missing, or mpi4py uses another MPI than the launcher's.
    """

    def __init__(self) -> None:
        """Start MPI, divide each host's cores among its ranks, and make an uncaught exception end all the ranks."""
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise TipeError(
                "distributed training needs mpi4py and an MPI library: `pip install mpi4py`, "
                f"and `pip install mpich` if the machine has no MPI ({str(error).splitlines()[0]})"
            ) from None
        self._mpi = MPI
        self._world = MPI.COMM_WORLD
        self.rank = self._world.rank
        self.size = self._world.size
        if self.size == 1 and launched_together():
            raise TipeError("the launcher started several processes, but MPI sees one: mpi4py uses another MPI than it")
        self._share_cores()
        self._abort_on_uncaught_exceptions()

    def _share_cores(self) -> None:
        """Divide the thread count by the number of ranks that run on this one's cores, unless the user chose it."""
        host = self._mpi.Get_processor_name()
        cores = sorted(system.affinity())
        sharing_ranks = 0  # including this one
        for other_host, other_cores in self.gather([host, cores]):
            if other_host == host and not set(other_cores).isdisjoint(cores):
                sharing_ranks += 1
        if not requested_threads():
            set_num_threads(max(1, get_num_threads() // sharing_ranks))

    def _abort_on_uncaught_exceptions(self) -> None:
        """Install an exception hook that ends all ranks, which would otherwise wait for a failed one for ever."""
        previous_hook = sys.excepthook

        def report_and_abort(
            error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
        ) -> None:
            """Print an uncaught exception as usual, and then end all ranks with exit status 1."""
            previous_hook(error_type, error, traceback)
            self.abort(1)

        sys.excepthook = report_and_abort

    def sum(self, array: np.ndarray) -> None:
        """Replace `array`, in place on every rank, with its sum over all ranks."""
        self._world.Allreduce(self._mpi.IN_PLACE, array)

    def gather(self, value: object) -> list[Any]:
        """Return every rank's `value`, in the order of the ranks.

        The values travel as JSON, because mpi4py's own `allgather` would unpickle what it receives.
        """
        encoded = np.frombuffer(json.dumps(value).encode(), np.uint8)
        lengths = np.zeros(self.size, np.int64)
        self._world.Allgather(np.array([len(encoded)], np.int64), lengths)
        all_encoded = np.empty(lengths.sum(), np.uint8)
        self._world.Allgatherv(encoded, (all_encoded, lengths.tolist()))
        boundaries = lengths.cumsum()[:-1]
        return [json.loads(message.tobytes()) for message in np.split(all_encoded, boundaries)]

    def abort(self, status: int) -> None:
        """End every rank, including this one, with the exit code `status`. With one rank, do nothing."""
        if self.size > 1:
            sys.stderr.flush()
            time.sleep(SECONDS_BEFORE_ABORT)
            self._world.Abort(status)
            os._exit(status)  # MPICH's Abort may return


@functools.cache
def ranks_for(distributed: bool) -> Ranks:
    """Return the group of MPI processes if `distributed`, or else this process alone. Each is created only once."""
    return MpiRanks() if distributed else Ranks()
