import io
import sys

import pytest

from rashomon_rep import NeighborhoodAgreement, config_context, get_config, set_config
from rashomon_rep._utils import progress as _progress
from tests.synthetic import make_views


def test_settings_nest_and_are_restored():
    original = get_config()
    with config_context(working_memory=64), config_context(progress=False):
        assert get_config() == {"working_memory": 64, "progress": False}
    assert get_config() == original
    set_config(working_memory=7)
    assert get_config()["working_memory"] == 7
    set_config(**original)
    with pytest.raises(ValueError, match="working_memory"):
        set_config(working_memory=0)


@pytest.mark.parametrize(
    ("is_terminal", "is_enabled", "delay", "is_shown"),
    [
        (True, True, 0, True),
        (False, True, 0, False),
        (True, False, 0, False),
        (True, True, 1e9, False),
    ],
)
def test_progress_bar_requires_terminal_setting_and_delay(
    is_terminal, is_enabled, delay, is_shown, monkeypatch
):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(_progress, "_DELAY_SECONDS", delay)
    with config_context(progress=is_enabled):
        NeighborhoodAgreement().fit_transform(make_views()[0])
    assert ("Searching the pool" in stream.getvalue()) == is_shown
    assert bool(stream.getvalue()) == is_shown
