"""What worker threads inherit from their caller, and what they restore."""

from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from hlvae_jax.core.backend.threads import limit_blas_threads, map_in_threads, run_in_thread


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("default_matmul_precision", "highest"),
        ("debug_nans", True),
        ("disable_jit", True),
        ("enable_x64", True),
        ("numpy_rank_promotion", "raise"),
        ("default_device", "cpu"),
    ],
)
def test_workers_have_the_callers_jax_option(name, value):
    def read_option(*_, **__):
        return getattr(jax.config, f"jax_{name}")

    with getattr(jax, name)(value):
        assert list(map_in_threads(read_option, range(4))) == [value] * 4
        with run_in_thread(read_option) as future:
            assert future.result() == value
    assert value not in map_in_threads(read_option, range(4))


def get_blas_thread_counts():
    return {
        library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"
    }


@pytest.mark.parametrize("exit_order", [(0, 1), (1, 0)])
def test_blas_thread_count_is_restored_after_overlapping_threads(exit_order):
    with limit_blas_threads():  # Load every BLAS library.
        pass
    # The thread that sets a limit controls OpenBLAS for as long as it lives.
    with ThreadPoolExecutor(1) as pool:
        limit = pool.submit(threadpool_limits, 2, "blas").result()
    with ThreadPoolExecutor(1) as first_pool, ThreadPoolExecutor(1) as second_pool:
        pools = first_pool, second_pool
        contexts = limit_blas_threads(), limit_blas_threads()
        for pool, context in zip(pools, contexts, strict=True):
            pool.submit(context.__enter__).result()
        counts_within = get_blas_thread_counts()
        for index in exit_order:
            pools[index].submit(contexts[index].__exit__, None, None, None).result()
        counts_after = get_blas_thread_counts()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(limit.restore_original_limits).result()
    assert (counts_within, counts_after) == ({1}, {2})
