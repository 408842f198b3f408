"""The report's prose: missing values, assumptions, hold-out results and warnings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hlvae_jax.table.encoding import schedule
from hlvae_jax.table.encoding.outliers import select_probable_errors
from hlvae_jax.table.encoding.panel import read_panel
from hlvae_jax.table.frames.adapters import Frame, Table
from hlvae_jax.table.frames.column import to_label
from hlvae_jax.table.reports.missing_values import compute_missing_masks
from hlvae_jax.table.rules.kinds.base import MIN_TRIAL_COUNT, Domain, Rule, RuleColumns
from hlvae_jax.table.rules.kinds.constant import Constant
from hlvae_jax.table.rules.kinds.gate import Gate
from hlvae_jax.table.rules.kinds.monotone import Monotone
from hlvae_jax.table.schema.covariate import reduce_by_subject
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.schema.schema import Schema

_KIND_DESCRIPTIONS = {
    "real": "numeric",
    "positive": "numeric and non-negative",
    "count": "a count",
    "bounded": "numeric and bounded",
    "score": "a score",
    "categorical": "categorical",
    "ordinal": "ordinal",
}
_BASELINE_DESCRIPTIONS = {
    "carry_forward": "carrying the last value forward",
    "interpolation": "interpolation between visits",
    "average": "the column's average",
}
_MAX_ERROR_FRACTION = 0.01  # of a column's values that may be data-entry errors
_MAX_PRINTED_ITEMS = 4
_NOMINAL_COVERAGE = 0.9
_COVERAGE_COLUMN = "coverage 0.9"
_COVERAGE_STD = 0.3  # of one value's indicator, √(0.9 · 0.1)
_MIN_ACCEPTABLE_COVERAGE = 0.87


class ReportSummary:
    """Sentences about a table, its schema, and a result of `evaluate` that has 90% coverage."""

    def __init__(self, schema: Schema, table: Table, evaluation: Frame) -> None:
        self._schema = schema
        self._table = table
        self._panel = read_panel(schema, table)
        self._values = {
            outcome.name: outcome.read_values(table.read_column(outcome.name))
            for outcome in schema.outcomes
        }
        self._absent_visit_count = int(schedule.find_absent_visits(schema, table).sum())
        rows = zip(*(evaluation[name] for name in evaluation.columns), strict=True)
        records = [dict(zip(evaluation.columns, row, strict=True)) for row in rows]
        self._scores = {record["column"]: record for record in records if record["cells"]}

    def describe_missing_values(self) -> Iterator[str]:
        """Yield sentences on the size of the table, its missing values and its dropouts."""
        data = self._panel.data
        subject_count = data.subject.max() + 1
        noun = "subjects" if subject_count > 1 else "subject"
        yield f"The table has {len(data):,} rows of {subject_count:,} {noun}."

        missing_counts = Counter({name: self._count_missing(name) for name in self._values})
        total = missing_counts.total()
        fraction = total / (len(data) + self._absent_visit_count) / len(missing_counts)
        sentence = f"{total:,} outcome values ({fraction:.1%}) are missing"
        if self._absent_visit_count:
            sentence += ", counting absent visits"
        if total:
            items = [f"{name} ({count:,})" for name, count in missing_counts.most_common() if count]
            sentence += f": {_join_items(items)}"
        yield f"{sentence}."

        if self._schema.schedule:
            observed_times = np.where(np.isnan(data.values).all(1), -np.inf, data.covariates[:, 0])
            last_times = reduce_by_subject(observed_times, data.subject, np.fmax)
            dropout_count = (last_times < np.float32(self._schema.schedule[-1])).sum()
            yield (
                f"{dropout_count:,} subjects ({dropout_count / subject_count:.0%}) have no outcome "
                "at the last scheduled visit."
            )
        covariate_counts = [
            f"{name} ({missing_mask.sum():,}, {missing_mask.mean():.1%})"
            for name, missing_mask in compute_missing_masks(self._schema, self._table).items()
            if name not in self._schema
        ]
        if covariate_counts:
            yield f"Covariate values are missing too: {_join_items(covariate_counts)}."

    def describe_assumptions(self) -> Iterator[str]:
        """Yield sentences on the model, the missingness mechanism, the kinds and the rules."""
        schema = self._schema
        yield f"Model: {schema.model_type}."
        yield (
            "Values are assumed to be missing at random: whether a value is missing may depend on "
            "the observed data, but not on the value itself. No data can confirm this."
        )
        names_by_kind: dict[str, list[str]] = {}
        for outcome in schema.outcomes:
            names_by_kind.setdefault(outcome.kind, []).append(str(outcome.name))
        yield " ".join(
            f"{_join_items(names)}: {_KIND_DESCRIPTIONS[kind]}."
            for kind, names in names_by_kind.items()
        )
        if schema.passthrough:
            columns = [f"{name} ({content_type})" for name, content_type in schema.passthrough]
            yield f"These columns are returned as they are: {_join_items(columns)}."
        rules = [rule.text for rule in (*schema.rules, schema.terminal) if rule and rule.text]
        if rules:
            yield f"Imputed values satisfy these rules: {_join_items(rules)}."

    def describe_evaluation(self) -> Iterator[str]:
        """Yield sentences on the error and the coverage for held-out values."""
        scores = self._scores.values()
        yield "A fifth of the observed values were held out, and then imputed by a new fit."
        if scores:
            ratios = np.array([_compare_with_baselines(score)[0] for score in scores])
            yield (
                f"It beat the best baseline method for {(ratios < 1).sum()} of {len(ratios)} "
                f"outcomes. Its error was typically {_format_ratio(np.median(ratios))}."
            )
        coverages = [score[_COVERAGE_COLUMN] for score in scores if _has_coverage(score)]
        if coverages:
            yield f"Its 90% intervals covered {np.mean(coverages):.0%} of the held-out values."

    def describe_warnings(self) -> Iterator[str]:
        """Yield warnings about implausible values, outliers, rules, visits and poor results."""
        for outcome in self._schema.modelled:
            values = self._values[outcome.name]
            if outcome.levels is None and not np.isnan(values).all():
                yield from self._describe_nonpositive_values(outcome.name)
                yield from self._describe_irregular_changes(outcome.name)
        yield from self._describe_outliers()
        yield from self._describe_rule_problems()
        if self._absent_visit_count:
            yield (
                f"{self._absent_visit_count:,} scheduled visits have no row. Add them before you "
                "sample imputations, or the dropouts are left out."
            )
        if self._panel.repeat_count:
            yield (
                f"{self._panel.repeat_count:,} rows repeat a subject and a time. They count as "
                "repeat measurements."
            )
        yield from self._describe_poor_scores()

    def describe_outcome(self, outcome: Outcome) -> str:
        """Return a paragraph on the kind, the missing values and the errors of `outcome`."""
        values = self._values[outcome.name]
        observed_range = ""
        if outcome.levels is None and not np.isnan(values).all():
            observed_range = f", observed from {np.nanmin(values):.4g} to {np.nanmax(values):.4g}"
        value_count = len(values) + self._absent_visit_count
        sentences = [
            f"This outcome is treated as {_KIND_DESCRIPTIONS[outcome.kind]}{observed_range}.",
            f"Of {value_count:,} values, {self._count_missing(outcome.name):,} are missing.",
        ]
        if not outcome.is_modeled:
            sentences.append("It is computed from other columns.")
        score = self._scores.get(str(outcome.name))
        if score:
            ratio, baseline = _compare_with_baselines(score)
            sentences.append(
                f"Imputations of held-out values were {_format_error(score)}, which is "
                f"{_format_ratio(ratio)} than {baseline} gives."
            )
            if _has_coverage(score):
                sentences.append(f"Their 90% intervals covered {score[_COVERAGE_COLUMN]:.0%}.")
        return " ".join(sentences)

    def _describe_nonpositive_values(self, name: Any) -> Iterator[str]:
        """Yield a warning if a few values are at most 0, and all the others are far above 0."""
        values = self._values[name]
        low_quantile, median = np.quantile(values[~np.isnan(values)], [_MAX_ERROR_FRACTION, 0.5])
        rows = np.flatnonzero(values <= 0)
        if len(rows) and low_quantile > median / 4 > 0:
            yield (
                "Perhaps impossible, as the other values are well above 0: "
                f"{self._format_cells(name, rows)}."
            )

    def _describe_irregular_changes(self, name: Any) -> Iterator[str]:
        """Yield a warning if a column is constant or monotone within subjects, but for few rows."""
        data = self._panel.data
        # Duplicate rows of the table share a row of the panel.
        _, table_rows = np.unique(self._panel.sorted_indices, return_index=True)
        values = self._values[name][table_rows]
        row_mask = np.ones(len(table_rows), bool)
        time = data.covariates[:, 0]
        cells = RuleColumns(data.subject, time, row_mask, {name: values}, {name: Domain(0, 1)})
        earlier_rows, later_rows = cells.find_consecutive_pairs(values)
        change_count = (values[earlier_rows] != values[later_rows]).sum()

        # Each candidate is a rule, the verb for a violation, and the number of possible violations.
        candidates: list[tuple[Rule, str, int]] = [
            (Monotone(name), "falls", change_count),
            (Monotone(name, -1), "rises", change_count),
        ]
        observed_values = values[~np.isnan(values)]
        mode_count = np.unique_counts(observed_values).counts.max()
        if mode_count < len(observed_values) / 4:  # a frequent value would repeat by accident
            candidates.insert(0, (Constant(name), "changes", len(later_rows)))
        for rule, verb, pair_count in candidates:
            rows = table_rows[rule.find_violations(cells) == 1]
            # One erroneous value can violate the rule at two visits.
            if (
                pair_count > MIN_TRIAL_COUNT
                and 0 < len(rows) <= 2 * _MAX_ERROR_FRACTION * pair_count
            ):
                yield (
                    f"{name} hardly ever {verb} within a subject, but does at "
                    f"{self._format_cells(name, rows)}."
                )
                return

    def _describe_outliers(self) -> Iterator[str]:
        outliers = select_probable_errors(self._panel.outliers)
        if outliers:
            cells = [
                self._format_cell(self._schema.modelled[outlier.column].name, outlier.row)
                for outlier in outliers[:_MAX_PRINTED_ITEMS]
            ]
            yield (
                "Masked as outliers, being far from the subject's other values and probably errors "
                f"({len(outliers):,} in all): {_join_items(cells, len(outliers))}."
            )

    def _describe_rule_problems(self) -> Iterator[str]:
        for rule in self._schema.rules:
            if isinstance(rule, Gate) and rule.value is None and rule.reason != "declared":
                yield (
                    f"{rule.column} was never recorded in one group, and stays missing there: "
                    f"{rule.text}. Say whether it applies."
                )
            elif rule in self._panel.rules and self._panel.rule_cells:
                violation_count = np.nansum(rule.find_violations(self._panel.rule_cells))
                if violation_count:
                    yield f"{violation_count:,.0f} rows violate the rule {rule.text}."

    def _describe_poor_scores(self) -> Iterator[str]:
        """Yield a warning for each coverage or error that is poor beyond its sampling noise."""
        for name, score in self._scores.items():
            coverage = score[_COVERAGE_COLUMN]
            standard_error = _COVERAGE_STD / np.sqrt(score["cells"])
            if coverage < min(_NOMINAL_COVERAGE - 2.5 * standard_error, _MIN_ACCEPTABLE_COVERAGE):
                yield (
                    f"The 90% intervals of {name} covered only {coverage:.0%} of held-out values."
                )
            ratio, baseline = _compare_with_baselines(score)
            if ratio > 1 + 2 / np.sqrt(score["cells"]):
                yield f"For {name}, {baseline} did better than the model."

    def _count_missing(self, name: Any) -> int:
        return int(np.isnan(self._values[name]).sum()) + self._absent_visit_count

    def _format_cells(self, name: Any, rows: np.ndarray) -> str:
        cells = [self._format_cell(name, row) for row in rows[:_MAX_PRINTED_ITEMS]]
        return _join_items(cells, len(rows))

    def _format_cell(self, name: Any, row: Any) -> str:
        row_label = to_label(self._table.read_column(name).row_labels[int(row)])
        return f"{name} = {self._values[name][row]:.6g} (row {row_label})"


def _has_coverage(score: dict[str, Any]) -> bool:
    return not np.isnan(score[_COVERAGE_COLUMN])


def _compare_with_baselines(score: dict[str, Any]) -> tuple[float, str]:
    """Return the ratio of the model's error to the best baseline method's, and that method."""
    best_method = min(_BASELINE_DESCRIPTIONS, key=lambda method: score[method])
    ratio = (score["model"] + 1e-12) / (score[best_method] + 1e-12)
    return ratio, _BASELINE_DESCRIPTIONS[best_method]


def _format_error(score: dict[str, Any]) -> str:
    error = score["model"]
    if score["metric"] == "error rate":
        return f"wrong {error:.0%} of the time"
    if score["metric"] == "levels off":
        return f"off by {error:.2g} levels on average"
    return f"typically off by {error:.3g}"


def _format_ratio(ratio: Any) -> str:
    direction = "less" if ratio <= 1 else "more"
    return f"{min(abs(1 - ratio), 9.99):.0%} {direction}"


def _join_items(items: Sequence[str], total_count: int | None = None) -> str:
    """Return the first few `items` as "a, b, c, d and 3 more", out of `total_count`."""
    omitted_count = (len(items) if total_count is None else total_count) - _MAX_PRINTED_ITEMS
    parts = list(items[:_MAX_PRINTED_ITEMS])
    if omitted_count > 0:
        parts.append(f"{omitted_count:,} more")
    if len(parts) < 2:
        return "".join(parts)
    return f"{', '.join(parts[:-1])} and {parts[-1]}"
