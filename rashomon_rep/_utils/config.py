"""Settings that change how a job runs, and never its result."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from rashomon_rep._utils.parameters import check_integer

_process_settings: dict[str, int] = {"progress": True, "working_memory": 512}
_local_settings: ContextVar[Mapping[str, int]] = ContextVar("settings", default=frozendict())


def get_config() -> dict[str, Any]:
    """Return the current settings. See :func:`set_config`."""
    return {**_process_settings, **_local_settings.get()}


def set_config(*, progress: bool | None = None, working_memory: int | None = None) -> None:
    """Change settings for the whole process.

    Parameters
    ----------
    progress : bool, optional
        Whether long jobs show a progress bar in a terminal or notebook. Initially True.
    working_memory : int, optional
        MiB that a search may use beyond the pool, its index and the result. Initially 512.
    """
    _process_settings.update(_check_settings(progress, working_memory))


@contextmanager
def config_context(
    *, progress: bool | None = None, working_memory: int | None = None
) -> Iterator[None]:
    """Change the settings of :func:`set_config` for one block of code, in this thread."""
    settings = {**_local_settings.get(), **_check_settings(progress, working_memory)}
    token = _local_settings.set(settings)
    try:
        yield
    finally:
        _local_settings.reset(token)


def get_working_bytes() -> int:
    return int(get_config()["working_memory"]) * 2**20


def _check_settings(progress: bool | None, working_memory: int | None) -> dict[str, int]:
    settings: dict[str, int] = {}
    if progress is not None:
        settings["progress"] = bool(progress)
    if working_memory is not None:
        settings["working_memory"] = check_integer("working_memory", working_memory)
    return settings
