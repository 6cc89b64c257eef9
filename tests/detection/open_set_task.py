from typing import NamedTuple

import numpy as np

from rashomon_rep import Views

CLASS_COUNT = 6
OOD_CLASS_COUNT = 30


class OpenSetTask(NamedTuple):
    """Gaussian classes in three views. The classifier is weak, and reads only ``own``."""

    pool: Views
    pool_labels: np.ndarray
    X: Views
    y: np.ndarray
    X_new: Views
    y_new: np.ndarray
    ood: Views


def draw_rows(clusters, rng):
    """Return one row of each cluster. Clusters from ``CLASS_COUNT`` up are OOD."""
    views = {}
    for name, width, noise in (("own", 8, 1.1), ("b", 24, 1.1), ("c", 16, 1.2)):
        centers = np.random.default_rng(width).normal(size=(CLASS_COUNT + OOD_CLASS_COUNT, width))
        views[name] = centers[clusters] + rng.normal(0, noise, (len(clusters), width))
        if name == "own":
            known = centers[:CLASS_COUNT]
            logits = (views[name] @ known.T - np.vecdot(known, known) / 2) / noise**2
    return Views(views, logits=logits)


def make_open_set_task():
    rng = np.random.default_rng(0)
    labels = [rng.integers(CLASS_COUNT, size=size) for size in (600, 500, 1500)]
    splits = [part for y in labels for part in (draw_rows(y, rng), y)]
    return OpenSetTask(
        *splits, draw_rows(CLASS_COUNT + rng.integers(OOD_CLASS_COUNT, size=400), rng)
    )


def concatenate_views(*parts):
    return Views({name: np.concatenate([X[name] for X in parts]) for name in parts[0].names})
