"""The thread pool, and the limit on BLAS threads."""

import jax
import jax.numpy as jnp
from threadpoolctl import threadpool_info, threadpool_limits

from hlvae_jax.core.backend.threads import limit_blas_threads, map_in_threads


def test_thread_map_preserves_order_and_x64_setting():
    with jax.enable_x64(True):
        actual = list(map_in_threads(lambda x: (x, jnp.result_type(float)), range(20)))
    assert actual == [(x, jnp.float64) for x in range(20)]


def test_blas_thread_count_is_restored_after_overlapping_contexts():
    def get_blas_thread_counts():
        return {
            library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"
        }

    first, second = limit_blas_threads(), limit_blas_threads()
    with limit_blas_threads():  # Load every BLAS library.
        pass
    with threadpool_limits(2):
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert get_blas_thread_counts() == {1}
        second.__exit__(None, None, None)
        assert get_blas_thread_counts() == {2}
