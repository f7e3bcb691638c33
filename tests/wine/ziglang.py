"""Stands in for the package under Wine 8, where Zig's Windows build does not run: it calls the Linux build."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def for_linux(word):
    return re.sub("C:", f"{os.environ['WINEPREFIX']}/drive_c", re.sub("(?i)Z:", "", word.replace("\\", "/")))


with tempfile.TemporaryDirectory() as folder:
    status, log = Path(folder, "status"), Path(folder, "log")
    zig = shlex.join([os.environ["LINUX_PYTHON"], "-m", "ziglang", *map(for_linux, sys.argv[1:])])
    here, into = for_linux(os.getcwd()), for_linux(folder)
    script = f"cd '{here}'; {zig} > '{into}/log' 2>&1; echo $? > '{into}/draft'; mv '{into}/draft' '{into}/status'"
    subprocess.run(["start", "/unix", "/bin/sh", "-c", script], check=True)  # which Wine cannot wait for
    while not status.exists():
        time.sleep(0.2)
    print(log.read_text("utf-8"))
    sys.exit(int(status.read_text()))
