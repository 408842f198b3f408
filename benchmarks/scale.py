"""A default `fit` and `impute` of generated tables, each in a new process: time, memory and error.

"error" is the RMSE of the real outcomes in the 1% of their cells that are held out, divided by the
RMSE of each subject's mean. Times are in seconds and in reference matmul times, and
"relative time" is the total time divided by that of the first table.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from time import perf_counter

import numpy as np
import pandas as pd
from generated import SHAPES, generate_table
from timing import get_peak_memory_megabytes, measure_reference_matmul_seconds

import hlvae_jax as hl


def measure_table(shape: str) -> dict:
    frame, kinds = generate_table(shape, 0)
    real_columns = [name for name, kind in kinds.items() if kind == "real"]
    truth = frame[real_columns]
    held_out_mask = truth.notna() & (np.random.default_rng(1).random(truth.shape) < 0.01)
    frame[real_columns] = truth.mask(held_out_mask)

    start_time = perf_counter()
    model = hl.HLVAE("id", "time", ["age", "arm"], kinds).fit(frame)
    fit_end_time = perf_counter()
    imputed_frame = model.impute(frame)
    record = {
        "rows": len(frame),
        "fit (s)": fit_end_time - start_time,
        "impute (s)": perf_counter() - fit_end_time,
        "peak MB": get_peak_memory_megabytes(),
    }

    def compute_rmse(predictions: pd.DataFrame) -> pd.Series:
        return ((predictions[real_columns] - truth)[held_out_mask] ** 2).mean() ** 0.5

    subject_means = frame.groupby("id")[real_columns].transform("mean").fillna(truth.mean())
    record["error"] = (compute_rmse(imputed_frame) / compute_rmse(subject_means)).mean()
    record["matmul (s)"] = measure_reference_matmul_seconds()
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=SHAPES, default=["large", "million"])
    tables = parser.parse_args().tables
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        results = pd.DataFrame(pool.map(measure_table, tables), tables)
    for call_name in ("fit", "impute"):
        results[f"{call_name} (matmuls)"] = results[f"{call_name} (s)"] / results["matmul (s)"]
    total_seconds = results["fit (s)"] + results["impute (s)"]
    results["relative time"] = total_seconds / total_seconds.iloc[0]
    print(results.round(3).to_string())


if __name__ == "__main__":
    main()
