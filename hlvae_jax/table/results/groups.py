"""The groups that a covariate defines, such as a trial's arms."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hlvae_jax.table.frames.column import format_list, to_label
from hlvae_jax.table.schema.levels import match_levels
from hlvae_jax.table.schema.schema import Schema

_MAX_NUMERIC_GROUPS = 12  # a numeric covariate with more distinct values is continuous
_BINARY_SPELLINGS = ("no", "n", "false", 0), ("yes", "y", "true", 1)


@dataclass(frozen=True, eq=False)
class Groups:
    """`values` has, for each covariate column that encodes `name`, its value in each group."""

    name: Any
    labels: list[Any]
    values: dict[int, np.ndarray]

    @classmethod
    def from_covariate(cls, schema: Schema, name: Any, rows: np.ndarray) -> Groups:
        """Return the groups of `name` in the encoded covariates `rows`. None gives one group."""
        if name is None:
            return cls(None, [None], {})
        column_indices = [
            index
            for index, covariate in enumerate(schema.covariates)
            if index > 0 and covariate.name == name  # column 0 is time
        ]
        if not column_indices:
            names = (
                format_list([covariate.name for covariate in schema.covariates[1:]], 20) or "none"
            )
            raise ValueError(f"{name!r} is not among the covariates: {names}. Fit with it as one.")
        covariate = schema.covariates[column_indices[0]]
        if len(column_indices) == 1 and covariate.role != "number":  # `rows` may lack a level
            values = np.arange(len(covariate.levels or (0, 1)), dtype=np.float32)[:, None]
        else:
            _, first_rows = np.unique(rows[:, column_indices[0]], return_index=True)
            values = rows[first_rows][:, column_indices]
            values = values[~np.isnan(values[:, 0])]
        if covariate.role == "number" and len(values) > _MAX_NUMERIC_GROUPS:
            raise ValueError(
                f"{name!r} has {len(values):,} values, so it makes no groups. Cut it into at most "
                f"{_MAX_NUMERIC_GROUPS} levels, and fit again."
            )
        labels = list(map(to_label, covariate.decode_values(values[:, 0])))
        return cls(name, labels, dict(zip(column_indices, values.T, strict=True)))

    def find_index(self, label: Any) -> int:
        """Return the index in `labels` of `label`, which may also be given as {name: label}."""
        label = to_label(label[self.name] if hasattr(label, "keys") else label)
        index = int(match_levels([label], self.labels)[0])
        if index >= 0:
            return index
        if self.labels == ["no", "yes"]:
            for index, spellings in enumerate(_BINARY_SPELLINGS):
                if match_levels([label], spellings)[0] >= 0:
                    return index
        raise ValueError(
            f"{self.name!r} has no group {label!r}, only {format_list(self.labels, 20)}."
        )

    def is_member(self, rows: np.ndarray, group_index: int) -> np.ndarray:
        """Return whether each of `rows` is in the group."""
        matches = [rows[:, column] == values[group_index] for column, values in self.values.items()]
        return np.all(matches, axis=0)

    def assign_rows(self, rows: np.ndarray, group_index: int) -> np.ndarray:
        """Return a copy of `rows` in which every row is in the group."""
        rows = rows.copy()
        for column, values in self.values.items():
            rows[:, column] = values[group_index]
        return rows
