"""A pool that stays on a device if it fits, and is otherwise streamed to it in blocks."""

from typing import NamedTuple

import torch
from sklearn.base import BaseEstimator
from torch import Tensor

from rashomon_rep._utils import (
    check_choice,
    check_integer,
    get_working_bytes,
    make_row_slices,
    resolve_device,
)
from rashomon_rep.neighbors._gpu import support
from rashomon_rep.neighbors._gpu.rows import MAX_BATCH_ROWS, DeviceRows, to_device
from rashomon_rep.neighbors.base import SearchResult, merge_block_results
from rashomon_rep.neighbors.rows import PoolRows, UnitRows

_GROUP_SIZE = 32
_MAX_SCRATCH_BYTES = 2**32
_FREE_MEMORY_FRACTION = 0.8


class DevicePlan(NamedTuple):
    """How one view uses a device."""

    device: torch.device
    product: str
    # The pool rows that are on the device at one time.
    block_rows: int
    scratch_bytes: int


def plan_device_use(
    shape: tuple[int, ...], is_out_of_core: bool, options: BaseEstimator
) -> DevicePlan:
    """``options`` is a ``TorchBackend``."""
    device = resolve_device(options.device)
    product = check_choice("product", options.product, ("auto", "float32", "float16", "fused"))
    if device.type == "mps" or (product == "auto" and device.type != "cuda"):
        product = "float32"
    elif product == "auto" or (product == "fused" and not support.can_use_triton(device)):
        product = "float16"
    budget = None
    if options.device_memory is not None:
        budget = check_integer("device_memory", options.device_memory) * 2**20
    elif device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        budget = int(_FREE_MEMORY_FRACTION * (torch.cuda.mem_get_info(device)[0] + cached))
    elif is_out_of_core:
        budget = get_working_bytes() // 2
    row_count, width = shape
    if budget is None:
        return DevicePlan(device, product, row_count, min(2**24, get_working_bytes() // 8))
    scratch_bytes = min(_MAX_SCRATCH_BYTES, budget // 8)
    row_bytes = 4 * width if product == "float32" else 6 * width + 160
    is_resident = row_count * row_bytes <= budget - 2 * scratch_bytes
    # A streamed block is small, since views that are fitted later may fill the device.
    block_rows = row_count if is_resident else max(1, 2 * scratch_bytes // row_bytes)
    return DevicePlan(device, product, block_rows, scratch_bytes)


class Float32Rows(NamedTuple):
    """Unit rows on a device, searched with float32 products. Near-ties are left to the host."""

    tensor: Tensor
    scratch_bytes: int

    def search(self, queries: Tensor, k: int) -> SearchResult:
        batch_rows = min(MAX_BATCH_ROWS, self.scratch_bytes // (16 * _GROUP_SIZE * k))
        batches = [self._search_batch(batch, k) for batch in queries.split(max(1, batch_rows))]
        similarities, indices = (torch.cat(one).cpu().numpy() for one in zip(*batches, strict=True))
        return similarities, indices

    def _search_batch(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        tile_rows = self.scratch_bytes // (4 * max(queries.shape))
        values = queries.new_empty((len(queries), 0))
        indices = queries.new_empty((len(queries), 0), dtype=torch.int64)
        for rows in make_row_slices(len(self.tensor), tile_rows):
            tile = support.multiply_in_float32(queries, self.tensor[rows])
            tile_values, columns = _select_top_k(tile, k)
            values = torch.cat([values, tile_values], dim=1)
            values, best = values.topk(min(k, values.shape[1]))
            indices = torch.cat([indices, columns + rows.start], dim=1).gather(1, best)
        return values, indices


class DevicePool:
    """The index of ``TorchBackend``."""

    def __init__(self, pool: PoolRows, plan: DevicePlan) -> None:
        self.pool = pool
        self.plan = plan
        block_rows = len(pool) if isinstance(pool, DeviceRows) else plan.block_rows
        self.blocks = make_row_slices(len(pool), block_rows)
        self.resident = self._load_block(self.blocks[0]) if len(self.blocks) == 1 else None

    def search(self, queries: UnitRows, k: int) -> SearchResult:
        on_device = to_device(queries, self.plan.device)

        def search_block(rows: slice) -> tuple[slice, SearchResult]:
            block = self._load_block(rows) if self.resident is None else self.resident
            values, indices = block.search(on_device, min(k, rows.stop - rows.start))
            return rows, (1 - values if isinstance(block, DeviceRows) else values, indices)

        return merge_block_results(map(search_block, self.blocks), k)

    def _load_block(self, rows: slice) -> DeviceRows | Float32Rows:
        if isinstance(self.pool, DeviceRows):
            return self.pool
        device, product, _, scratch_bytes = self.plan
        shape = (rows.stop - rows.start, self.pool.shape[1])
        tensor = torch.empty(shape, dtype=torch.float32, device=device)
        for part in make_row_slices(shape[0], get_working_bytes() // (32 * shape[1])):
            block = self.pool[rows.start + part.start : rows.start + part.stop]
            tensor[part] = to_device(block, device)
        if product == "float32":
            return Float32Rows(tensor, scratch_bytes)
        return DeviceRows(tensor, scratch_bytes, uses_triton=product == "fused")


def _select_top_k(tile: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return each row's k largest values and their columns.

    They lie in the k groups of columns with the largest maxima, which take one quick pass, or in
    the last columns, which fill no group.
    """
    row_count, column_count = tile.shape
    group_count = column_count // _GROUP_SIZE
    if group_count < 4 * k:
        return tile.topk(min(k, column_count), sorted=False)
    grouped_count = group_count * _GROUP_SIZE
    maxima = tile[:, :grouped_count].unflatten(1, (_GROUP_SIZE, group_count)).amax(dim=1)
    groups = maxima.topk(k, sorted=False).indices
    members = group_count * torch.arange(_GROUP_SIZE, device=tile.device)
    remainder = torch.arange(grouped_count, column_count, device=tile.device)
    columns = (members[:, None] + groups[:, None, :]).flatten(1)
    columns = torch.cat([columns, remainder.expand(row_count, -1)], dim=1)
    values, best = tile.gather(1, columns).topk(k, sorted=False)
    return values, columns.gather(1, best)
