"""The part of a whole `tipe train` that more cores cannot shorten. The arguments are that command's.

It runs on one thread, with no data cache, while another notes where it is. All is serial but kernels and thread pools.
"""

import os
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter

SHARED = {("engine/machine.py", "run"), ("runtime/session.py", "run"), ("support/threads.py", "mapped")}


def watch(thread: int, seconds: Counter[str], done: threading.Event) -> None:
    last = time.perf_counter()
    while not done.wait(0.002):
        stack = traceback.walk_stack(sys._current_frames()[thread])
        calls = [(frame.f_code.co_filename.rpartition("/tipe/"), frame.f_code.co_name) for frame, _ in stack]
        own = [(path[2], name) for path, name in calls if path[1]] or [("importing", "")]
        place = "importing" if any("importlib" in path[2] for path, _ in calls) else own[0][0]
        now = time.perf_counter()
        seconds["" if own[0] in SHARED else place] += now - last
        last = now


if __name__ == "__main__":
    seconds, done = Counter[str](), threading.Event()
    threading.Thread(target=watch, args=(threading.get_ident(), seconds, done)).start()
    with tempfile.TemporaryDirectory() as work:
        os.environ.update(TIPE_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TIPE_CACHE=work)
        try:
            from tipe.cli import main

            main(["train", *sys.argv[1:], "--out", f"{work}/run"])
        finally:
            done.set()
    total, serial = seconds.total(), seconds.total() - seconds.pop("")
    print(f"\n{serial:.1f} s of {total:.1f} are serial: {serial / total:.1%}")
    print(", ".join(f"{spent:.2f} in {place}" for place, spent in seconds.most_common(12)))
