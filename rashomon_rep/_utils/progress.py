"""Progress bars for work that lasts more than a few seconds."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

lazy from tqdm import tqdm

from rashomon_rep._utils.config import get_config

_DELAY_SECONDS = 3.0


@contextmanager
def track_progress(
    total: int, description: str, unit: str = "rows"
) -> Iterator[Callable[[int], None]]:
    """Yield ``advance(amount)``, which any thread may call.

    The bar is created only after the delay, because tqdm starts a thread and a process lock.
    """
    show_time = time.monotonic() + _DELAY_SECONDS
    lock = threading.Lock()
    bar = None
    completed = 0

    def advance(amount: int) -> None:
        nonlocal bar, completed
        with lock:
            completed += amount
            if bar is not None:
                bar.update(amount)
            elif time.monotonic() >= show_time and _is_stderr_interactive():
                bar = tqdm(desc=description, total=total, initial=completed, unit=unit, leave=False)

    try:
        yield advance if get_config()["progress"] else lambda amount: None
    finally:
        if bar is not None:
            bar.close()


def _is_stderr_interactive() -> bool:
    return sys.stderr is not None and (
        sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
    )
