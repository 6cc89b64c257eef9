import matplotlib.pyplot as plt
import numpy as np
import pytest

from rashomon_rep import FailureDetector
from rashomon_rep.detection import PerformanceEstimate
from rashomon_rep.plot import PerformanceDisplay

ESTIMATES = [
    PerformanceEstimate(0.9, 0.88, 0.92, 0.02, 0.1, 0.01, 0.4),
    PerformanceEstimate(0.7, np.nan, np.nan, np.nan, 1.0, 0.2, 0.0),
    PerformanceEstimate(0.6, 0.55, 0.66, 0.08, 0.4, 0.3, 0.001),
]


def test_panels_show_every_field():
    names = ["$\\bad$", "_b", "c"]
    display = PerformanceDisplay(ESTIMATES, batch_names=names).plot(c="black")
    display.figure_.canvas.draw()
    top, middle, bottom = display.axes_
    assert display.line_.get_ydata().tolist() == [0.9, 0.7, 0.6]
    assert display.line_.get_color() == "black"
    segments = [segment.tolist() for segment in display.intervals_.get_segments() if len(segment)]
    assert segments == [[[0, 0.88], [0, 0.92]], [[2, 0.55], [2, 0.66]]]
    expected = [[0.1, 1, 0.4], [0.01, 0.2, 0.3], [0.02, np.nan, 0.08]]
    np.testing.assert_array_equal([line.get_ydata() for line in middle.lines], expected)
    assert bottom.lines[0].get_ydata().tolist() == [0.4, 1e-6, 0.001]
    assert [patch.get_x() for patch in top.patches] == [0.5, 1.5]
    assert [label.get_text() for label in bottom.get_xticklabels()] == names


def test_from_estimator_draws_on_the_given_axes(task):
    detector = FailureDetector(task.pool).fit(task.X, task.y)
    batches = {"Monday": task.X_new[:50], "Tuesday": task.X_new[50:90]}
    _, ax = plt.subplots()
    display = PerformanceDisplay.from_estimator(detector, batches, confidence_level=0.5, ax=ax)
    assert (display.ax_, display.batch_names) == (ax, list(batches))
    expected = detector.estimate_performance(batches["Tuesday"], confidence_level=0.5)
    assert display.estimates[1] == expected
    assert len(PerformanceDisplay.from_estimator(detector, iter(batches.values())).estimates) == 2


def test_invalid_arguments_raise():
    for estimates in ([], ESTIMATES[0]):
        with pytest.raises(ValueError, match="non-empty list"):
            PerformanceDisplay(estimates).plot()
    with pytest.raises(ValueError, match="one name for each of the 3"):
        PerformanceDisplay(ESTIMATES, batch_names=["a"]).plot()
    with pytest.raises(TypeError, match="FailureDetector or SelectiveClassifier"):
        PerformanceDisplay.from_estimator(object(), [])
