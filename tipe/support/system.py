"""What differs between Linux, macOS and Windows. No other module asks which it is on."""

import contextlib
import functools
import io
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from tipe.support.chunks import ceil_div

IS_WINDOWS = sys.platform == "win32"
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
LONG_PATH = 160  # characters, which leave 100 of Windows' usual limit for what lies under it
TRIES, PAUSE = 100, 0.02  # for a file that another program has open. One that watches it leaves only short gaps


def after_fork(function: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=function)


def cgroup_numbers(controller: str, *names: str) -> list[list[int]]:
    """The numbers in the named control files, for this process's cgroup and each above it that sets a limit."""
    if sys.platform != "linux" or not OWN_CGROUPS.exists():
        return []
    folders = set()
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(",") or not controllers:  # version 2 has one tree for all
            own = Path(path.lstrip("/"))
            folders |= {CGROUPS / controllers / folder for folder in [own, *own.parents]}
    files = [[folder / name for name in names if os.access(folder / name, os.R_OK)] for folder in folders]
    limits = [[word for file in found for word in file.read_text().split()] for found in files]
    return [list(map(int, words)) for words in limits if words and all(word.isdigit() for word in words)]


@functools.cache
def memory_bytes() -> int:
    """In this machine or container."""
    import psutil

    limits = cgroup_numbers("memory", "memory.max", "memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(limit[0] for limit in limits)])


def affinity() -> set[int]:
    """The processors that this process may run on."""
    import psutil

    return set(range(os.cpu_count() or 1) if sys.platform == "darwin" else psutil.Process().cpu_affinity())


@functools.cache
def usable_cores() -> int:
    """Those in the affinity mask, within the container's quota. A hyper-thread shares its core's arithmetic."""
    import psutil

    cores = psutil.cpu_count(logical=False) or sys.maxsize
    limits = cgroup_numbers("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([cores, len(affinity()), *(ceil_div(*limit) for limit in limits if len(limit) == 2)])


def level_2_bytes() -> int | None:
    """The size of a core's L2 cache, which only Linux tells."""
    with contextlib.suppress(OSError, ValueError):
        return 1024 * int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip().removesuffix("K"))
    return None


def is_running(process: int) -> bool:
    import psutil

    return psutil.pid_exists(process)


def unlimited(path: Path, always: bool = False) -> Path:
    """Windows takes a path of any length, and names such as `aux`, only in this form."""
    if not IS_WINDOWS or str(path).startswith("\\\\?\\") or not (always or len(os.path.abspath(path)) > LONG_PATH):
        return path
    whole = os.path.abspath(path)
    return Path("\\\\?\\" + (f"UNC{whole[1:]}" if whole.startswith("\\\\") else whole))


def allowed_name(name: str) -> str:
    """Of a file. On Windows, a colon would open a hidden stream of another."""
    return re.sub(r'[<>:"|?*\x00-\x1f]', "_", name) if IS_WINDOWS else name


def is_device(path: Path) -> bool:
    """As Windows takes `nul` and `con.onnx` to be, in any folder."""
    return os.path.abspath(path).startswith("\\\\.\\")


def open_nameless(folder: Path) -> int | None:
    """A file that leaves nothing behind, even after SIGKILL. Only some of Linux's file systems have them."""
    with contextlib.suppress(AttributeError, OSError):
        return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


def give_name(descriptor: int, path: Path) -> None:
    os.link(f"/proc/self/fd/{descriptor}", path.absolute(), src_dir_fd=descriptor)  # which makes it follow the link


def replace(draft: Path, target: Path) -> None:
    """Rename a file so that the change survives a power cut."""
    if IS_WINDOWS:  # which refuses while a reader or a virus scanner has either open
        for _ in range(TRIES):
            with contextlib.suppress(PermissionError):
                return os.replace(draft, target)
            time.sleep(PAUSE)
    os.replace(draft, target)
    if not IS_WINDOWS:
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def shell_line(words: Iterable[object]) -> str:
    return (subprocess.list2cmdline if IS_WINDOWS else shlex.join)(list(map(str, words)))


def print_any_script() -> None:
    """Into a file or a pipe, Windows would write its code page, which lacks most."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8" if IS_WINDOWS else None, errors="backslashreplace")
