import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from rashomon_rep import NeighborhoodAgreement
from rashomon_rep.plot import NeighborGalleryDisplay
from tests.plot.test_curves import as_svg
from tests.synthetic import make_views

NEIGHBORS = {"a": [[0, 1, 2]], "$b$": [[1, 0, 3]], "_c": [[4, 5, 0]]}


@pytest.fixture(scope="module")
def fitted():
    X, _ = make_views(62)
    return NeighborhoodAgreement(10).fit(X[:60]), X[60:]


def test_shared_neighbors_are_framed_and_text_is_literal():
    pool = pd.Series(
        [r"$5 or $\nope{", "_x_ <b>", "a\tb\nc", "long " * 99, "", "f"], range(6, 0, -1)
    )
    labels = [f"${row}^$" for row in range(6)]
    display = NeighborGalleryDisplay(
        NEIGHBORS, ["$q^$"], pool, modality="text", titles=["$t^$"], pool_labels=labels
    ).plot()
    np.testing.assert_array_equal(display.n_sharing, [[[3, 2, 1], [2, 3, 1], [1, 1, 3]]])
    widths = [frame.get_linewidth() for frame in display.axes_[0].patches]
    assert widths == [3, 2.5, 0.5, 2.5, 3, 0.5, 0.5, 0.5, 3]
    assert [text.get_text() for text in display.axes_[0].texts].count("2/3") == 2
    svg = as_svg(display.figure_)
    for text in [pool.iloc[0], "_x_ &lt;b&gt;", "a b c", "…", "$q^$", "$t^$", "$b$", "_c", *labels]:
        assert text in svg


def test_text_gallery_of_six_views_fits_a_page_and_counts_the_sharing_views():
    neighbors = {f"view{view}": [[0, 1 + view // 4, 3 + view, 9 + view]] * 2 for view in range(6)}
    texts = ["Why was I charged twice for one payment with my card? " * 3] * 15
    display = NeighborGalleryDisplay(neighbors, texts[:2], texts, modality="text").plot()
    assert (display.figure_.get_size_inches() <= (11, 8.5)).all()
    display.figure_.canvas.draw()
    ax = display.axes_[0]
    counts = [text.get_text() for text in ax.texts if text.get_bbox_patch()]
    assert counts == ["4/6"] * 4 + ["2/6"] * 2
    bodies = [text for text in ax.texts if text.get_text().startswith("Why")][1:]
    for frame, text in zip(ax.patches, bodies, strict=True):
        corners = text.get_window_extent().corners()
        assert frame.get_window_extent().count_contains(corners) == 4


def test_displayed_images_match_kneighbors(fitted):
    scorer, X = fitted
    images = np.arange(62, dtype=np.uint8)[:, None, None, None] * np.ones((6, 8, 3), np.uint8)
    display = NeighborGalleryDisplay.from_estimator(
        scorer, X, images[60:], images[:60], n_neighbors=3, query_labels=["cat", "dog"]
    )
    _, indices = scorer.kneighbors(X, 3)
    for row, ax in enumerate(display.axes_):
        shown = [image.get_array()[0, 0, 0] for image in ax.images]
        assert shown == [60 + row, *indices["a"][row], *indices["b"][row], *indices["c"][row]]
    assert display.axes_[1].get_title("left") == f"dog: agreement {scorer.score_samples(X)[1]:.2f}"
    display.figure_.canvas.draw()


def test_only_displayed_files_are_read_with_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (8, 4)).save(path := tmp_path / "rotated.jpg", exif=exif)
    pool = [path] * 6 + [tmp_path / "missing.jpg"]
    _, ax = plt.subplots()
    NeighborGalleryDisplay(NEIGHBORS, [str(path)], pool).plot(ax)
    assert {image.get_array().shape for image in ax.images} == {(8, 4, 3)}
    with pytest.raises(ValueError, match=r"row 0 of pool.*missing\.jpg"):
        NeighborGalleryDisplay(NEIGHBORS, [path], pool[::-1]).plot()


def test_inputs_that_do_not_match_the_embeddings_raise(fitted):
    scorer, X = fitted
    for queries, pool, message in [
        (["q"], ["p"] * 60, "queries must have one item"),
        (["q"] * 2, ["p"] * 61, "pool must have one item"),
    ]:
        with pytest.raises(ValueError, match=message):
            NeighborGalleryDisplay.from_estimator(scorer, X, queries, pool, modality="text")
    with pytest.raises(ValueError, match="modality='text'"):
        NeighborGalleryDisplay.from_estimator(scorer, X, ["q"] * 2, ["p"] * 60)
    with pytest.raises(ValueError, match="1 to 12 queries, got 13"):
        NeighborGalleryDisplay.from_estimator(scorer, X[[0] * 13], ["q"] * 13, ["p"] * 60)
    with pytest.raises(ValueError, match=r"returns \(distances, indices\)"):
        NeighborGalleryDisplay(scorer.kneighbors(X)[0], ["q"] * 2, ["p"] * 60)
    assert not plt.get_fignums()
