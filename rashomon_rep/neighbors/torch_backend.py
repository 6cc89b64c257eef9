"""The torch backend."""

from dataclasses import KW_ONLY, dataclass

from numpy.typing import ArrayLike

from rashomon_rep.neighbors.base import Backend, SearchResult
from rashomon_rep.neighbors.rows import LazyRows, PoolRows, UnitRows, is_out_of_core
lazy from rashomon_rep.neighbors._gpu.pool import DevicePool, plan_device_use
lazy from rashomon_rep.neighbors._gpu.rows import DeviceRows, normalize_on_device


@dataclass(eq=False, repr=False)
class TorchBackend(Backend):
    """Exact search with torch, on the CPU, CUDA or MPS.

    Parameters
    ----------
    device : str, default="auto"
    product : {"auto", "float32", "float16", "fused"}, default="auto"
        ``"float16"`` multiplies on tensor cores, whose proven error bound rules out nearly all
        rows, and rescores the rest in float64. ``"auto"`` does so on CUDA. ``"fused"`` does the
        same in Triton kernels, where Triton can run. MPS has no float64, and always uses
        ``"float32"``. The result is the same.
    device_memory : int, optional
        MiB of the device's memory that one view may use. A pool that needs more is streamed from
        the host in blocks. The default is 80% of what a CUDA device has free.
    """

    device: str = "auto"
    _: KW_ONLY
    product: str = "auto"
    device_memory: int | None = None

    def reads_lazily(self, pool: LazyRows) -> bool:
        return True

    def build(self, pool: PoolRows) -> DevicePool:
        return DevicePool(pool, plan_device_use(pool.shape, is_out_of_core(pool), options=self))

    def rows_of(self, index: DevicePool, pool: PoolRows) -> PoolRows:
        return index.resident if isinstance(index.resident, DeviceRows) else pool

    def search(self, index: DevicePool, queries: UnitRows, k: int) -> SearchResult:
        return index.search(queries, k)

    def _load_resident_rows(
        self, array: ArrayLike, shape: tuple[int, ...], name: str
    ) -> DeviceRows | None:
        """Normalize a view on the device, with no copy on the host, if it can stay there."""
        plan = plan_device_use(shape, is_out_of_core=False, options=self)
        if plan.product == "float32" or plan.block_rows < shape[0]:
            return None
        rows = normalize_on_device(array, name, plan.device)
        return DeviceRows(rows, plan.scratch_bytes, uses_triton=plan.product == "fused")
