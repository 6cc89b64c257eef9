import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from rashomon_rep import compare_encoders
from rashomon_rep.plot import EncoderComparisonDisplay
from tests.plot.test_curves import NAMES_WITH_MARKUP, as_svg
from tests.synthetic import make_views

X, LABELS = make_views(120, {"$a^$": 8, "_b": 4}, n_classes=3, noise=1)


def compare_views(**options):
    groups = np.array(NAMES_WITH_MARKUP)[LABELS]
    return compare_encoders(X, baseline="$a^$", candidate="_b", groups=groups, **options)


@pytest.mark.parametrize(
    ("labels", "column"), [(None, "estimated_delta"), (LABELS, "precision_delta")]
)
def test_bars_are_the_worst_groups_from_the_top(labels, column):
    comparison = compare_views(reference_labels=labels)
    _, ax = plt.subplots()
    display = EncoderComparisonDisplay(comparison, max_groups=2).plot(ax, color="red")
    assert [bar.get_width() for bar in display.bars_] == comparison.groups[column][:2].tolist()
    assert display.bars_[0].get_facecolor() == (1, 0, 0, 1)
    assert ax.yaxis_inverted()
    assert ("95% interval" in ax.get_title()) == (labels is not None)


def test_names_and_typical_queries_are_literal():
    comparison = compare_views()
    texts = pd.Series([f"$query^{row}$" for row in range(120)], range(120, 0, -1))
    svg = as_svg(EncoderComparisonDisplay(comparison, query_texts=texts).plot().figure_)
    for text in ["$a^$ → _b", *NAMES_WITH_MARKUP, *texts.iloc[comparison.groups["query_id"]]]:
        assert text in svg


def test_invalid_input_raises_before_a_figure_opens():
    comparison = compare_views()
    with pytest.raises(ValueError, match="each of the 120 queries"):
        EncoderComparisonDisplay(comparison, query_texts=["a"]).plot()
    with pytest.raises(ValueError, match="max_groups"):
        EncoderComparisonDisplay(comparison, max_groups=0).plot()
    with pytest.raises(TypeError, match="result of compare_encoders"):
        EncoderComparisonDisplay(comparison.groups).plot()
    assert not plt.get_fignums()
