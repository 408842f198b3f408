"""The cohorts, tasks, scores and baseline methods of `benchmarks/cohorts.py`."""
