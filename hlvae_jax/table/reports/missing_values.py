"""The missing masks that the missingness plot and the report share."""

from typing import Any

import numpy as np

from hlvae_jax.table.encoding import schedule
from hlvae_jax.table.frames.adapters import Table
from hlvae_jax.table.schema.covariate import Covariate
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.schema.schema import Schema
from hlvae_jax.table.schema.subjects import encode_subjects


def compute_missing_masks(schema: Schema, table: Table) -> dict[Any, np.ndarray]:
    """Return the missing mask of each outcome, and of each covariate that has missing values.

    Rows are in order of time, and include the scheduled visits that `table` lacks.
    """
    if schedule.find_absent_visits(schema, table).any():
        table, _ = schedule.add_absent_visits(schema, table, None)
    time = schema.time.read_values(table.read_column(schema.time.name))
    row_order = np.lexsort((encode_subjects(schema.id_columns, table), time))
    columns: list[Outcome | Covariate] = [*schema.outcomes, *schema.covariates]
    masks = {}
    for column in columns:
        missing_mask = np.isnan(column.read_values(table.read_column(column.name)))
        if column.name in schema or missing_mask.any():
            masks[column.name] = missing_mask[row_order]
    return masks
