"""The search of a pool against itself, in which each tile serves its rows and its columns."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from threading import Event

from rashomon_rep._utils import (
    Float32Array,
    check_cancelled,
    get_thread_count,
    get_working_bytes,
    run_in_threads,
)
from rashomon_rep.neighbors._cpu.selection import NO_INDEX, Candidates
from rashomon_rep.neighbors._cpu.simd import MASK_BITS
from rashomon_rep.neighbors._cpu.tiles import Search, split_rows
from rashomon_rep.neighbors.base import (
    ProgressCallback,
    SearchResult,
    allocate_result,
    ignore_progress,
)

_BLOCK_ROWS = 3072
_CANCELLATION_POLL_SECONDS = 0.05


class SymmetricSearch(Search):
    """A search whose tiles also serve its transpose: the search of the pool in the queries."""

    def is_symmetry_faster(self) -> bool:
        """Whether the products saved outweigh the scattered writes and the repeated rescoring."""
        section_rows = min(self.n_pool, self._count_buffers(get_working_bytes() // 4))
        rows_per_neighbor = min(16, 6000 / self.width)
        min_rows = max(rows_per_neighbor * self.k, 256 * get_thread_count(), 2**19 / self.width)
        return section_rows >= min_rows

    def run_symmetric(self, advance: ProgressCallback) -> SearchResult:
        """Only two sections have buffers at a time. The result holds the state of the others."""
        result = allocate_result(self.n_pool, self.k)
        sections = self._split_queries(can_be_whole=True)
        for i, rows in enumerate(sections):
            by_row = self._make_candidates(rows, self._seed_result(rows, result))
            self._scan_sections(rows, by_row, rows, by_row, advance)
            for columns in sections[:i]:
                by_column = self._make_candidates(columns, result)
                self._scan_sections(rows, by_row, columns, by_column, advance)
                self._write_results(by_column, result, is_final=rows is sections[-1])
            self._write_results(by_row, result, is_final=rows is sections[-1])
        self.free_buffers.clear()
        return self.complete_result(result)

    def run_join(
        self, transpose: SymmetricSearch, bounds: Sequence[Float32Array]
    ) -> list[SearchResult]:
        """Return the results of both searches, above each query's lower bound in ``bounds``.

        Unused entries have the similarity -2.
        """
        results = [allocate_result(len(bound), self.k) for bound in bounds]
        for (similarities, indices), bound in zip(results, bounds, strict=True):
            similarities[:], indices[:] = bound[:, None], NO_INDEX
        column_sections = transpose._split_queries()
        for rows in self._split_queries():
            by_row = self._make_candidates(rows, results[0])
            for columns in column_sections:
                by_column = transpose._make_candidates(columns, results[1])
                self._scan_sections(rows, by_row, columns, by_column, ignore_progress)
                transpose._write_results(by_column, results[1], is_final=False)
            self._write_results(by_row, results[0], is_final=False)
        for search, result in zip((self, transpose), results, strict=True):
            search.free_buffers.clear()
            similarities, indices = search.redo_unverified(result)
            is_unused = indices == NO_INDEX
            similarities[is_unused], indices[is_unused] = -2, 0
        return results

    def _split_queries(self, can_be_whole: bool = False) -> list[slice]:
        max_rows = max(MASK_BITS, self._count_buffers(get_working_bytes() * 5 // 8))
        is_whole = can_be_whole and self.n_queries <= max_rows
        n_sections = 1 if is_whole else -(-2 * self.n_queries // max_rows)
        sections = split_rows(slice(0, self.n_queries), n_sections)
        self.buffer_rows = max(section.stop - section.start for section in sections)
        return sections

    def _scan_sections(
        self,
        rows: slice,
        by_row: Candidates,
        columns: slice,
        by_column: Candidates,
        advance: ProgressCallback,
    ) -> None:
        """Scan two sections against each other, in rounds whose tasks share no query."""
        n_rows = rows.stop - rows.start
        n_blocks = 2 * get_thread_count() * -(-n_rows // (2 * get_thread_count() * _BLOCK_ROWS))
        lefts, rights = split_rows(rows, n_blocks), split_rows(columns, n_blocks)
        work = n_rows * (columns.stop - columns.start) / self.n_pool
        if by_row is by_column:
            rounds = [[(block, block) for block in lefts], *schedule_round_robin(lefts)]
        else:
            size = max(len(lefts), len(rights))
            rounds = [[] for _ in range(size)]
            for i, left in enumerate(lefts):
                for j, right in enumerate(rights):
                    rounds[(j - i) % size].append((left, right))
            work *= 2
        pairs = [pair for pairs in rounds for pair in pairs]

        def scan_pair(i: int) -> None:
            is_diagonal = by_row is by_column and pairs[i][0] == pairs[i][1]
            self._scan_tiles(*pairs[i], by_row, None if is_diagonal else by_column)
            advance(int(work * (i + 1) / len(pairs)) - int(work * i / len(pairs)))

        blocks = [((id(by_row), left.start), (id(by_column), right.start)) for left, right in pairs]
        run_with_exclusive_keys(scan_pair, blocks)


def run_with_exclusive_keys(
    function: Callable[[int], None], keys: Sequence[Collection[Hashable]]
) -> None:
    """Call ``function`` with each index of ``keys``. Tasks that share a key run in order.

    A thread waits only for those tasks, where a barrier would make it wait for the slowest of all.
    """
    latest: dict[Hashable, Event] = {}
    tasks = []
    for index, task_keys in enumerate(keys):
        predecessors = [latest[key] for key in task_keys if key in latest]
        latest |= dict.fromkeys(task_keys, finished := Event())
        tasks.append((index, predecessors, finished))

    def run_task(task: tuple[int, list[Event], Event]) -> None:
        index, predecessors, finished = task
        # Tasks start in order, so each predecessor is running, has finished, or has failed.
        while not all(event.wait(_CANCELLATION_POLL_SECONDS) for event in predecessors):
            check_cancelled()
        function(index)
        finished.set()

    run_in_threads(run_task, tasks)


def schedule_round_robin[Item](items: list[Item]) -> Iterator[list[tuple[Item, Item]]]:
    """Yield rounds of disjoint pairs, so that every two items are paired exactly once."""
    ring: list[Item | None] = [*items, *[None] * (len(items) % 2)]
    for _ in range(len(ring) - 1):
        pairs = zip(ring[: len(ring) // 2], reversed(ring), strict=False)
        yield [(left, right) for left, right in pairs if left is not None and right is not None]
        ring.insert(1, ring.pop())
