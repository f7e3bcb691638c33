"""Launches several ranks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.common import python

MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))


needs_mpi = pytest.mark.skipif(
    not MPIEXEC or python("-c", "import mpi4py").returncode, reason="needs mpi4py and mpiexec"
)


TRAIN = ["-m", "tipe", "train", "--no-plots", "--out", "run"]


def mpiexec(ranks, *arguments):
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)
