"""The default CPU backend."""

from collections.abc import Sequence

from rashomon_rep._utils import Float32Array, check_choice
from rashomon_rep.neighbors.base import (
    Backend,
    ProgressCallback,
    RankRange,
    SearchResult,
    search_in_blocks,
)
from rashomon_rep.neighbors.rows import LazyRows, PoolRows, UnitRows, as_read_only
lazy from rashomon_rep._utils import as_kernel_rows
lazy from rashomon_rep.neighbors._cpu.operands import Operand, PoolOperands
lazy from rashomon_rep.neighbors._cpu.symmetric import SymmetricSearch
lazy from rashomon_rep.neighbors._cpu.tiles import Search, search_without_kernels

# Rows with norms within this factor of 1 can be multiplied in float32 before normalization.
_MAX_NORM = 1e9


class NumpyBackend(Backend):
    """Exact search on all CPU cores, in cache-sized tiles.

    Parameters
    ----------
    product : {"auto", "float32", "int16", "int8"}, default="auto"
        ``"float32"`` multiplies tiles with BLAS. The others multiply quantized rows, whose proven
        error bound rules out nearly all of the pool, and rescore the rest; they need an x86
        processor with AVX2. ``"auto"`` selects by size and processor. The result is the same.
    """

    def __init__(self, product: str = "auto") -> None:
        self.product = product

    def build(self, pool: PoolRows, is_kept: bool = True) -> PoolOperands:
        check_choice("product", self.product, ("auto", "float32", "int16", "int8"))
        return PoolOperands(pool, self.product, is_kept)

    def search(
        self, index: PoolOperands, queries: UnitRows, k: int, exact_ranks: RankRange | None = None
    ) -> SearchResult:
        """As :meth:`Backend.search`.

        Similarities below 0.999 whose ranks are outside ``range(*exact_ranks)`` may be estimates.
        No row crosses either end of that range.
        """
        if index.is_search_small(len(queries)):
            return search_without_kernels(index.rows[:], queries, k)
        pool = index.get_operand(len(queries), k)
        return Search(Operand(as_read_only(queries)), pool, k, exact_ranks).run()

    def search_once(self, pool: UnitRows, queries: UnitRows, k: int) -> SearchResult:
        return self.search(NumpyBackend.build(self, pool, is_kept=False), queries, k)

    def reads_lazily(self, pool: LazyRows) -> bool:
        if as_kernel_rows(pool.source) is None:
            return False
        return bool(1 / _MAX_NORM < pool.scales.min() <= pool.scales.max() < _MAX_NORM)

    def search_pool(
        self,
        index: PoolOperands,
        pool: PoolRows,
        k: int,
        advance: ProgressCallback,
        exact_ranks: RankRange | None = None,
    ) -> SearchResult:
        if index.is_search_small(len(pool)):
            return super().search_pool(index, pool, k, advance)
        operand = index.get_operand(len(pool), k)
        search = SymmetricSearch(operand, operand, k, exact_ranks)
        if search.is_symmetry_faster():
            return search.run_symmetric(advance)
        return search_in_blocks(
            lambda rows: Search(Operand(rows), operand, k, exact_ranks).run(), pool, k, advance
        )

    def search_across(
        self,
        index: PoolOperands,
        rows: slice,
        guests: UnitRows,
        floors: Sequence[Float32Array],
        k: int,
    ) -> list[SearchResult]:
        """Search the pool's ``rows`` in ``guests``, another shard's rows, and the reverse.

        ``floors`` holds each side's lower bounds, and only similarities above them are returned.
        Unused entries have the similarity -2.
        """
        local = index.get_operand(len(guests), k).take(rows)
        remote = Operand.from_pool(as_read_only(guests), local.quantizer)
        return SymmetricSearch(local, remote, k).run_join(SymmetricSearch(remote, local, k), floors)
