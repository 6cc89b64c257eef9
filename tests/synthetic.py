"""Seeded data with the structure of real views: noisy projections of shared clusters."""

import numpy as np

from rashomon_rep import Views


def make_views(n_rows=300, widths=None, n_classes=4, noise=0.3, seed=0):
    """Return float32 views of the same clustered samples, and each sample's cluster."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(n_classes, size=n_rows)
    latent = 1.5 * rng.normal(size=(n_classes, 8))[labels] + rng.normal(size=(n_rows, 8))
    arrays = {}
    for name, width in (widths or {"a": 16, "b": 24, "c": 12}).items():
        projected = latent @ rng.normal(size=(8, width)) / np.sqrt(8)
        arrays[name] = (projected + noise * rng.normal(size=projected.shape)).astype(np.float32)
    return Views(arrays), labels
