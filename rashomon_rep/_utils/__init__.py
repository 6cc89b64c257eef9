"""Arrays, threads, memory, settings and optional imports, for every other package."""

from rashomon_rep._utils.arrays import (
    Rows,
    as_row_source,
    check_embedding_shape,
    drop_unused_columns,
    find_zero_rows,
    get_column_labels,
    is_dask,
    is_tensor,
    normalize_rows,
    normalize_sparse_rows,
    take_rows,
    to_numpy,
    to_real_numbers,
)
from rashomon_rep._utils.config import config_context, get_config, get_working_bytes, set_config
from rashomon_rep._utils.device import resolve_device
from rashomon_rep._utils.files import write_atomically
from rashomon_rep._utils.memory import (
    allocate_aligned_array,
    allocate_file_array,
    allocate_row_block,
    allocate_scratch_array,
    check_file_size,
    check_result_fits,
    find_memory_map,
)
from rashomon_rep._utils.optional import import_optional
from rashomon_rep._utils.parameters import check_choice, check_integer, is_fitted
from rashomon_rep._utils.progress import track_progress
from rashomon_rep._utils.threads import (
    check_cancelled,
    get_thread_count,
    limit_blas_threads,
    make_balanced_slices,
    make_row_slices,
    override_thread_count,
    reset_after_fork,
    reuse_threads,
    run_in_threads,
)
from rashomon_rep._utils.types import (
    REGULAR_LENGTHS,
    ArrayInput,
    BoolArray,
    Device,
    FilePath,
    Float32Array,
    Float64Array,
    IndexArray,
    Int32Array,
    Int64Array,
    RandomSeed,
)
from rashomon_rep._utils.warn import warn_caller
lazy from rashomon_rep._utils.jit import REORDER_SUMS, compile_kernel
lazy from rashomon_rep._utils.row_kernels import as_kernel_rows, normalize_block, widen_float
