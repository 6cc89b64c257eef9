"""The CPU search: tiles of products, each scanned while it is still in cache."""

from collections import defaultdict

import numpy as np

from rashomon_rep._utils import (
    BoolArray,
    Float32Array,
    allocate_aligned_array,
    check_cancelled,
    get_thread_count,
    get_working_bytes,
    limit_blas_threads,
    make_balanced_slices,
    make_row_slices,
    run_in_threads,
)
from rashomon_rep.neighbors._cpu import refinement, selection
from rashomon_rep.neighbors._cpu.operands import Operand
from rashomon_rep.neighbors._cpu.quantization import BIAS_ALLOWANCE, as_query_codes
from rashomon_rep.neighbors._cpu.selection import BUDGET, COUNT, EXACT, LIMIT, NO_INDEX, Candidates
from rashomon_rep.neighbors._cpu.simd import GROUP_ROWS, MASK_BITS
from rashomon_rep.neighbors.base import (
    RankRange,
    SearchResult,
    allocate_result,
    merge_top_k,
    select_top_k,
)
from rashomon_rep.neighbors.rows import LazyRows, UnitRows, as_read_only

# (rows, columns). BLAS copies both operands for every tile, so its tiles are larger.
FLOAT_TILE = (512, 2048)
INTEGER_TILE = (48, 1024)
# The (rows, columns) of integer tiles that one kernel call covers.
_INTEGER_STRIP = (384, 16_384)
# With longer codes, a panel does not stay in cache, so each load of it must serve more queries.
_MAX_CACHED_CODE_BYTES = 8192
# Smaller pools take taller strips, which amortize the cost of a task.
_SMALL_POOL_ROWS = 2048


class Search:
    """One search of ``queries`` in ``pool``. Only ``exact_ranks`` need exact similarities."""

    buffer_rows = 0  # A common buffer height lets every section reuse the same buffers.

    def __init__(
        self, queries: Operand, pool: Operand, k: int, exact_ranks: RankRange | None = None
    ) -> None:
        self.queries, self.pool, self.quantizer = queries, pool, pool.quantizer
        self.k = k
        self.exact_ranks = exact_ranks or (0, k)
        self.n_queries, self.n_pool = len(queries.rows), len(pool.rows)
        self.width = int(pool.rows.shape[1])
        self.tile_rows, self.tile_columns = INTEGER_TILE if self.quantizer else FLOAT_TILE
        self.strip_rows, self.strip_columns = _INTEGER_STRIP if self.quantizer else FLOAT_TILE
        is_int8 = self.quantizer and self.quantizer.dtype == np.int8
        has_loose_bounds = is_int8 and not pool.fine_codes
        self.capacity = min(self.n_pool, 5 * k + 320 if has_loose_bounds else 3 * k + 64) + 1
        self.margin = 0.0
        if self.quantizer:
            if self.quantizer.width * self.quantizer.dtype.itemsize > _MAX_CACHED_CODE_BYTES:
                self.tile_rows = self.strip_rows // 2
            self.strip_rows *= 2 if self.n_pool <= _SMALL_POOL_ROWS else 1
            # The bound is the worst case. Typical errors are sqrt(2 width) times smaller, so this
            # is 3.5 standard deviations for int8, and 7 for int16.
            typical_error = pool.mean_error / self.quantizer.signs.shape[1] ** 0.5
            self.margin = (2.5 if is_int8 else 5) * typical_error
        self.is_verified = np.ones(self.n_queries, bool)
        self.free_buffers: dict[tuple[int, ...], list[Float32Array]] = defaultdict(list)

    def run(self) -> SearchResult:
        n_threads = get_thread_count()
        min_part_rows = 4 * self.k + 2 * MASK_BITS
        n_parts = min(n_threads, self.n_pool * self.width // 2**21, self.n_pool // min_part_rows)
        if n_parts > 1 and self.n_queries <= 16 * n_parts:
            # With so few queries, the threads partition the pool instead.
            parts = split_rows(slice(0, self.n_pool), n_parts)
            tasks = [(part, allocate_result(self.n_queries, self.k)) for part in parts]
            run_in_threads(lambda task: self._search_block(slice(0, self.n_queries), *task), tasks)
            return self.complete_result(merge_top_k([result for _, result in tasks], self.k))
        result = allocate_result(self.n_queries, self.k)
        max_rows = self._count_buffers(get_working_bytes() // (4 * n_threads))
        size = min(self.strip_rows, max_rows, -(-self.n_queries // n_threads))
        blocks = make_balanced_slices(self.n_queries, size, GROUP_ROWS if size > 64 else 1)
        with limit_blas_threads():
            run_in_threads(
                lambda rows: self._search_block(rows, slice(0, self.n_pool), result), blocks
            )
        return self.complete_result(result)

    def complete_result(self, result: SearchResult) -> SearchResult:
        """Search again for the queries that kept a placeholder, and for the unverified ones."""
        if self.pool.sample:
            has_placeholder = self.is_verified & (result[1].max(axis=1) == NO_INDEX)
            self._redo_queries(has_placeholder, self.pool._replace(sample=None), result)
        return self.redo_unverified(result)

    def redo_unverified(self, result: SearchResult) -> SearchResult:
        """Search with float32 tiles for each query whose quantized result is not verified."""
        if self.quantizer:
            self._redo_queries(~self.is_verified, Operand(self.pool.rows), result)
        return result

    def _redo_queries(self, is_selected: BoolArray, pool: Operand, out: SearchResult) -> None:
        selected = np.flatnonzero(is_selected)
        block_rows = get_working_bytes() // (32 * (self.width + 2 * self.k))
        for block in make_row_slices(len(selected), block_rows):
            queries = Operand(as_read_only(self.queries.rows[rows := selected[block]]))
            out[0][rows], out[1][rows] = Search(queries, pool, self.k).run()

    def _count_buffers(self, n_bytes: int) -> int:
        """Return the number of queries whose candidate buffers fit in ``n_bytes``."""
        return max(1, n_bytes // (8 * (self.capacity + MASK_BITS)))

    def _search_block(self, rows: slice, columns: slice, out: SearchResult) -> None:
        queries = Operand.from_queries(self.queries.rows[rows], self.quantizer)
        block = Search(queries, self.pool, self.k, self.exact_ranks)
        block.free_buffers = self.free_buffers
        all_rows, block_out = slice(0, block.n_queries), (out[0][rows], out[1][rows])
        candidates = block._make_candidates(all_rows, block._seed_result(all_rows, block_out))
        block._scan_tiles(all_rows, columns, candidates)
        is_final = columns == slice(0, self.n_pool)
        block._write_results(candidates, block_out, is_final)
        self.is_verified[rows][~block.is_verified] = False

    def _seed_result(self, rows: slice, out: SearchResult) -> SearchResult | None:
        """Fill ``out[rows]`` with placeholders that k pool rows very probably exceed, if any."""
        queries, quantizer, sample = self.queries, self.quantizer, self.pool.sample
        query_codes, pool_codes = queries.fine_codes, self.pool.fine_codes
        if not (quantizer and sample and query_codes and pool_codes):
            return None

        def seed_block(block: slice) -> None:
            block = slice(rows.start + block.start, rows.start + block.stop)
            codes = as_query_codes(queries.codes, block, quantizer)
            fine = query_codes.take(block), pool_codes
            thresholds = refinement.estimate_thresholds(codes, fine, sample, self.k)
            thresholds -= self.margin * queries.data.errors[block]
            out[0][block], out[1][block] = thresholds[:, None], NO_INDEX

        size = min(self.strip_rows, 2**19 // len(sample.indices))
        run_in_threads(seed_block, make_balanced_slices(rows.stop - rows.start, size, GROUP_ROWS))
        return out

    def _acquire_buffer(self, *shape: int) -> Float32Array:
        """Reuse an earlier task's array. Some allocators, such as Dask's, would map new pages."""
        try:
            return self.free_buffers[shape].pop()
        except IndexError:
            return allocate_aligned_array(shape, np.float32)

    def _make_candidates(
        self, rows: slice, partial_result: SearchResult | None = None
    ) -> Candidates:
        n_rows = rows.stop - rows.start
        # Vector loads read past the end of the thresholds, and of a row of values.
        thresholds = np.full(n_rows + MASK_BITS, -np.inf, np.float32)
        values = self._acquire_buffer(max(n_rows, self.buffer_rows) + 1, self.capacity + MASK_BITS)
        indices = self._acquire_buffer(*values.shape).view(np.int32)
        margins = np.zeros(n_rows, np.float32)
        if self.quantizer:
            margins[:] = self.margin * self.queries.data.errors[rows] + 4 * BIAS_ALLOWANCE
        state = np.zeros((n_rows, 4), np.int32)
        state[:, LIMIT] = min(self.capacity, (2 if self.pool.fine_codes else 3) * self.k + 64)
        # Beyond this many rescorings, float32 tiles are faster.
        state[:, BUDGET] = 2 * self.capacity + self.n_pool // 24
        if partial_result is not None:
            values[:n_rows, : self.k] = similarities = partial_result[0][rows]
            indices[:n_rows, : self.k] = partial_result[1][rows]
            is_verified = self.is_verified[rows]
            state[is_verified, COUNT] = state[is_verified, EXACT] = self.k
            thresholds[:n_rows] = np.where(is_verified, similarities.min(axis=1), np.inf)
        data = self.queries.data, self.pool.data
        buffers = margins, thresholds, state, values, indices
        return Candidates(rows.start, self.k, *data, *buffers)

    def _scan_tiles(
        self, rows: slice, columns: slice, by_row: Candidates, by_column: Candidates | None = None
    ) -> None:
        height = min(self.tile_rows, rows.stop - rows.start)
        # Fewer queries take wider tiles, unless a tile's pool rows have to be read into memory.
        is_streamed = isinstance(self.pool.rows, LazyRows) and not self.quantizer
        width = self.tile_columns * (1 if is_streamed else self.tile_rows // height)
        width = min(width, columns.stop - columns.start)
        # The 16 padding columns prevent cache set conflicts between rows.
        tile = self._acquire_buffer(height + -height % GROUP_ROWS, width + -width % MASK_BITS + 16)
        if self.pool.fine_codes:
            fine = self.queries.fine_codes, self.pool.fine_codes
            scratch = refinement.allocate_scratch(min(self.strip_rows, rows.stop - rows.start))
        step = self.strip_columns if self.quantizer else width
        for row in range(rows.start, rows.stop, self.strip_rows):
            block = slice(row, min(row + self.strip_rows, rows.stop))
            if self.quantizer:
                codes = as_query_codes(self.queries.codes, block, self.quantizer), self.pool.codes
            else:
                queries = self.queries.rows[block]
            for column in range(columns.start, columns.stop, step):
                n_rows, n_columns = block.stop - row, min(step, columns.stop - column)
                extent = row, n_rows, column, n_columns
                if self.quantizer:
                    targets = by_row, by_column or by_row, by_column is not None
                    if self.pool.fine_codes:
                        refinement.scan_strip(codes, fine, scratch, extent, *targets)
                    else:
                        selection.scan_strip(codes, tile, extent, *targets)
                else:
                    pool_rows = self.pool.rows[column : column + n_columns]
                    np.matmul(queries, pool_rows.T, out=tile[:n_rows, :n_columns])
                    selection.scan_tile_rows(tile, extent, by_row)
                    if by_column:
                        selection.scan_tile_columns(tile, extent, by_column)
                check_cancelled()
        self.free_buffers[tile.shape].append(tile)

    def _write_results(self, top: Candidates, out: SearchResult, is_final: bool) -> None:
        """A result that is not final will be merged, so all its similarities must be exact."""
        ranks = self.exact_ranks if is_final else (0, self.k)
        slots = np.arange(len(top.state))
        blocks = make_balanced_slices(len(slots), 2**16 // self.k)
        if self.quantizer and (self.quantizer.dtype == np.int8 or ranks[0] == 0):
            # Queries with one common candidate have many, which stay in cache if they run in turn.
            min_indices = np.empty(len(slots), np.int32)
            run_in_threads(lambda i: selection.prune_candidates(top, slots[i], min_indices), blocks)
            slots = min_indices.argsort()
        run_in_threads(
            lambda i: selection.write_results(top, slots[i], ranks, out, self.is_verified), blocks
        )
        self.free_buffers[top.values.shape] += top.values, top.indices.view(np.float32)


def search_without_kernels(pool: UnitRows, queries: UnitRows, k: int) -> SearchResult:
    """Search a small pool with BLAS and NumPy's selection, which need no compilation."""
    similarities, indices = allocate_result(len(queries), k)

    def search_block(rows: slice) -> None:
        similarities[rows], indices[rows] = select_top_k(queries[rows] @ pool.T, k)

    max_pairs = min(2**19, get_working_bytes() // (64 * get_thread_count()))
    with limit_blas_threads():
        run_in_threads(search_block, make_balanced_slices(len(queries), max_pairs // len(pool)))
    return similarities, indices


def split_rows(rows: slice, n_parts: int) -> list[slice]:
    """Split ``rows`` into at most ``n_parts``, at multiples of MASK_BITS so panels stay whole."""
    n_masks = -(-(rows.stop - rows.start) // MASK_BITS)
    starts = sorted({rows.start + MASK_BITS * (n_masks * i // n_parts) for i in range(n_parts)})
    return list(map(slice, starts, [*starts[1:], rows.stop]))
