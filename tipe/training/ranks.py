"""The processes that train one model together: one, or those that MPI started."""

import functools
import json
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from tipe.errors import ArgumentError, TipeError
from tipe.support import system
from tipe.support.threads import get_num_threads, requested_threads, set_num_threads

# What MPICH and Intel MPI, Open MPI, and Slurm's srun tell the processes that they start.
LAUNCH_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def launched_together() -> bool:
    """Whether this process is one of several that a launcher started."""
    return any(os.environ.get(name, "1") != "1" for name in LAUNCH_SIZES)


class Ranks:
    """A single process."""

    rank, size = 0, 1

    def part(self, count: int) -> slice:
        """This rank's part of `count` samples. It may be empty."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum(self, array: np.ndarray) -> None:
        """Replace `array`, on every rank, with the sum of all ranks'."""

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, which is anything that JSON can hold."""
        return [value]

    def agree(self, facts: Mapping[str, Any]) -> None:
        """Refuse to go on unless every rank has the same `facts`."""
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, 1):
            for name, value in first.items():
                if theirs.get(name) != value:
                    raise ArgumentError(
                        f"the ranks differ in their {name}: rank 0 has {value!r:.300}, "
                        f"but rank {rank} has {theirs.get(name)!r:.300}"
                    )

    def abort(self, status: int) -> None:
        """End the other ranks too, which would otherwise wait for this one for ever."""


class MpiRanks(Ranks):
    """The processes of MPI_COMM_WORLD. Those on one host share its cores."""

    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise TipeError(
                "distributed training needs mpi4py and an MPI library: `pip install mpi4py`, "
                f"and `pip install mpich` if the machine has no MPI ({str(error).splitlines()[0]})"
            ) from None
        self._mpi, self._world = MPI, MPI.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size
        if self.size == 1 and launched_together():
            raise TipeError("the launcher started several processes, but MPI sees one: mpi4py uses another MPI than it")
        me = [MPI.Get_processor_name(), sorted(system.affinity())]
        neighbours = sum(host == me[0] and not set(cores).isdisjoint(me[1]) for host, cores in self.gather(me))
        if not requested_threads():
            set_num_threads(max(1, get_num_threads() // neighbours))

        report = sys.excepthook

        def report_and_abort(*error: Any) -> None:
            report(*error)
            self.abort(1)

        sys.excepthook = report_and_abort

    def sum(self, array: np.ndarray) -> None:
        self._world.Allreduce(self._mpi.IN_PLACE, array)

    def gather(self, value: Any) -> list[Any]:
        # mpi4py's own allgather would unpickle.
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        lengths = np.zeros(self.size, np.int64)
        self._world.Allgather(np.array([len(text)], np.int64), lengths)
        texts = np.empty(lengths.sum(), np.uint8)
        self._world.Allgatherv(text, (texts, lengths.tolist()))
        return [json.loads(part.tobytes()) for part in np.split(texts, lengths.cumsum()[:-1])]

    def abort(self, status: int) -> None:
        if self.size > 1:
            sys.stderr.flush()
            time.sleep(0.5)  # lets the launcher pass on what the ranks have printed
            self._world.Abort(status)
            os._exit(status)  # MPICH's Abort may return


@functools.cache
def ranks_for(distributed: bool) -> Ranks:
    return MpiRanks() if distributed else Ranks()
