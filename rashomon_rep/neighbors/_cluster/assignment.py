"""The assignment of views to workers.

Every shard repeats the top-k selection and receives every query, so each view has the fewest shards
that balance the load.
"""

from collections.abc import Sequence

# The smallest shard, as a fraction of one worker's load. A worker can absorb two smaller ones, so
# its load is at most 1.16 times the mean.
_MIN_LOAD = 0.08
# The cost of a view's top-k selection, in dimensions of the matrix product.
_SELECTION_WIDTH = 640


def assign_workers(view: int, widths: Sequence[int], workers: Sequence[str]) -> dict[str, float]:
    """Return the fraction of the view at index ``view`` that each of its workers holds.

    The views' costs are consecutive intervals, and each worker takes an equal part of their union.
    """
    costs = [width + _SELECTION_WIDTH for width in widths]
    start, stop = (len(workers) * sum(costs[:end]) / sum(costs) for end in (view, view + 1))
    loads = {worker: min(stop, i + 1) - max(start, i) for i, worker in enumerate(workers)}
    min_load = min(_MIN_LOAD, max(loads.values()))
    loads = {worker: load for worker, load in loads.items() if load >= min_load}
    return {worker: load / sum(loads.values()) for worker, load in loads.items()}
