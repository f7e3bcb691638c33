"""Progress bars, on standard error."""

import sys
from typing import Any


def bar(total: int, title: str, **options: Any) -> Any:
    """A tqdm bar that is drawn only where it can be redrawn."""
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # its watcher thread would make a later fork unsafe
    live = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(total=total, desc=title, disable=not live, leave=False, dynamic_ncols=True, **options)
