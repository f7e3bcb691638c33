"""Hides the differences between Linux, macOS and Windows. No other module checks which of them it is on.

A *cgroup* (control group) is how Linux limits the memory and processor time of a container.
"""

import contextlib
import errno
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
CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")  # lists the cgroups that this process is in
LONG_PATH = 160  # characters; of Windows' usual limit, this leaves 100 for the names under a folder
EXTENDED_PATH_PREFIX = "\\\\?\\"
DEVICE_PATH_PREFIX = "\\\\.\\"
# For renaming a file that another program has open on Windows. A program that watches the file leaves only short gaps.
RENAME_ATTEMPTS = 100
RENAME_PAUSE_SECONDS = 0.02


def after_fork(function: Callable[[], None]) -> None:
    """Register a function to be called in the child after every fork. On Windows, which has no fork, do nothing."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=function)


def cgroup_folders(controller: str) -> set[Path]:
    """Return the folders of this process's cgroup and of its ancestors, for a controller such as "memory" or "cpu".

    A cgroup (control group) is how Linux limits a container's resources. On other systems the result is empty.
    """
    if sys.platform != "linux" or not OWN_CGROUPS.exists():
        return set()
    folders = set()
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)  # each line is "id:controllers:path"
        is_version_2 = not controllers  # it has one tree for all the controllers
        if is_version_2 or controller in controllers.split(","):
            cgroup = Path(path.lstrip("/"))
            folders |= {CGROUPS / controllers / folder for folder in [cgroup, *cgroup.parents]}
    return folders


def cgroup_limits(controller: str, *file_names: str) -> list[list[int]]:
    """Return the limits that this process's cgroup and its ancestors set, as one list of numbers for each cgroup.

    A cgroup (control group) is how Linux limits a container's use of a resource, which `controller` names: "memory"
    or "cpu". A cgroup's list has the numbers in those of the named control files that it has. A cgroup that sets no
    limit, and so has "max" or -1 there, is left out.
    """
    limits = []
    for folder in cgroup_folders(controller):
        words = []
        for name in file_names:
            if os.access(folder / name, os.R_OK):
                words += (folder / name).read_text().split()
        if words and all(word.isdigit() for word in words):
            limits.append([int(word) for word in words])
    return limits


@functools.cache
def memory_bytes() -> int:
    """Return the machine's total memory in bytes, or the container's limit if that is lower."""
    import psutil

    # The file has one number. Its name differs between versions 2 and 1 of Linux's control groups.
    limits = cgroup_limits("memory", "memory.max", "memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *(limit[0] for limit in limits)])


def affinity() -> set[int]:
    """Return the numbers of the logical processors that this process may run on. On macOS, that is all of them."""
    import psutil

    if sys.platform == "darwin":
        return set(range(os.cpu_count() or 1))
    return set(psutil.Process().cpu_affinity())


@functools.cache
def usable_cores() -> int:
    """Return the number of physical cores, or fewer if the affinity mask or the container's CPU quota allows fewer.

    Hyper-threads are not counted, because they share their core's arithmetic units.
    """
    import psutil

    physical_cores = psutil.cpu_count(logical=False) or sys.maxsize
    counts = [physical_cores, len(affinity())]
    # A container may use `quota` of CPU time in each `period`. Version 2 of Linux's control groups has both in
    # "cpu.max", and version 1 has a file for each.
    for limit in cgroup_limits("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
        if len(limit) == 2:
            quota, period = limit
            counts.append(ceil_div(quota, period))
    return min(counts)


def level_2_bytes() -> int | None:
    """Return the size of one core's L2 cache in bytes, or None if it is unknown. Only Linux reports it."""
    with contextlib.suppress(OSError, ValueError):
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip()
        return 1024 * int(size.removesuffix("K"))
    return None


def is_running(process: int) -> bool:
    """Return True if a process with this id exists on this machine."""
    import psutil

    return psutil.pid_exists(process)


def extended_length_path(path: Path, always: bool = False) -> Path:
    """Return a long path in Windows' extended-length form. Return a short path, or any path elsewhere, unchanged.

    Only in that form does Windows accept a path of any length, and reserved names such as `aux`. With `always`, a
    short path is converted too.
    """
    if not IS_WINDOWS or str(path).startswith(EXTENDED_PATH_PREFIX):
        return path
    absolute = os.path.abspath(path)
    if len(absolute) <= LONG_PATH and not always:
        return path
    is_network_share = absolute.startswith("\\\\")
    if is_network_share:
        return Path(f"{EXTENDED_PATH_PREFIX}UNC{absolute[1:]}")
    return Path(EXTENDED_PATH_PREFIX + absolute)


def allowed_name(name: str) -> str:
    """Return a file name with "_" for each character that Windows forbids. On other systems, return it unchanged.

    On Windows, a colon in a name would open a hidden stream of another file.
    """
    return re.sub(r'[<>:"|?*\x00-\x1f]', "_", name) if IS_WINDOWS else name


def is_device(path: Path) -> bool:
    """Return True for a reserved Windows device name, such as `nul` or `con.onnx`, in any folder."""
    # Windows resolves such a name to a path in its device namespace, which has this prefix.
    return os.path.abspath(path).startswith(DEVICE_PATH_PREFIX)


def open_nameless(folder: Path) -> int | None:
    """Open a temporary file without a name in a folder, for writing, and return its descriptor.

    Such a file leaves nothing behind, even after SIGKILL. Only some of Linux's file systems support it; anywhere else,
    the result is None.
    """
    with contextlib.suppress(AttributeError, OSError):
        return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


def give_name(descriptor: int, path: Path) -> None:
    """Make a file that `open_nameless` opened appear in the file system, at `path`.

    The file was opened with Linux's O_TMPFILE, so until now it has had only its `descriptor`.
    """
    # Passing src_dir_fd makes os.link follow the symbolic link in /proc, rather than link to the link itself.
    os.link(f"/proc/self/fd/{descriptor}", path.absolute(), src_dir_fd=descriptor)


def replace(draft: Path, target: Path) -> None:
    """Rename the file `draft` to `target`, replacing any file there, so that the change survives a power cut.

    Windows refuses while a reader or a virus scanner has either file open, so there it is retried for two seconds.
    """
    if IS_WINDOWS:
        for _ in range(RENAME_ATTEMPTS):
            try:
                os.replace(draft, target)
                return
            except PermissionError:
                time.sleep(RENAME_PAUSE_SECONDS)
        os.replace(draft, target)  # the last attempt, whose error is raised
        return

    os.replace(draft, target)
    folder_descriptor = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder_descriptor)  # the rename is on disk only once the folder is
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # with which a network share says that it cannot do that
            raise
    finally:
        os.close(folder_descriptor)


def shell_line(words: Iterable[object]) -> str:
    """Join a command's arguments into one line, quoted for this system's shell."""
    arguments = [str(word) for word in words]
    return subprocess.list2cmdline(arguments) if IS_WINDOWS else shlex.join(arguments)


def allow_unicode_output() -> None:
    """Reconfigure standard output and standard error so that printing text in any writing system cannot fail.

    Characters that cannot be encoded become backslash escapes. On Windows the streams also switch to UTF-8, because
    files and pipes would otherwise get the local code page, which lacks most characters.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8" if IS_WINDOWS else None, errors="backslashreplace")
