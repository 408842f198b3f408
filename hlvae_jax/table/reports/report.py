"""The report: a self-contained HTML page about a fitted model and its table."""

import base64
import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from html import escape
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hlvae_jax.core import ConvergenceError, ConvergenceWarning
from hlvae_jax.core.copula.diagnostics import QUANTITIES
from hlvae_jax.table.estimators.estimator import Estimator
from hlvae_jax.table.estimators.hlvae import HLVAE
from hlvae_jax.table.frames import markup
from hlvae_jax.table.frames.adapters import Frame, wrap_frame
from hlvae_jax.table.frames.column import to_label
from hlvae_jax.table.frames.errors import InputWarning
from hlvae_jax.table.reports import plots
from hlvae_jax.table.reports.evaluation import evaluate
from hlvae_jax.table.reports.summary_text import ReportSummary
from hlvae_jax.table.schema.schema import Schema
from hlvae_jax.table.schema.subjects import encode_subjects

_COVERAGE_LEVELS = 0.2, 0.5, 0.8, 0.9, 0.95
_MAX_OUTCOME_SECTIONS = 12
_MAX_GROUPS = 4  # in a plot of trajectories
_MAX_SUMMARY_WARNINGS = 5
_MAX_DIAGNOSTIC_ROWS = 8
_LIMIT_NAME = "--epochs (max_epochs in Python)"
_ARM_NAME_PATTERN = re.compile(r"arm|treat|therapy|trt|group", re.IGNORECASE)
_HTML_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body {font: 16px/1.5 system-ui, sans-serif; max-width: 75rem; margin: 1rem auto; padding: 0 1rem}
table {border-collapse: collapse; display: block; overflow-x: auto}
caption {caption-side: bottom; text-align: left; color: #555; padding-top: .5rem}
th, td {border-bottom: 1px solid #ddd; padding: .2rem 1.2rem .2rem 0}
.overview, .figures {display: grid; gap: 0 2rem;
  grid-template-columns: repeat(auto-fit, minmax(min(var(--min-width), 100%), 1fr))}
.overview {--min-width: 28rem} .figures {--min-width: 20rem}
h1, .overview h2, ul {margin: .4rem 0} h2 {font-size: 1.2rem} ul {padding-left: 1.2rem}
.attention {background: #fff6e0; padding: 0 1rem; border-radius: .4rem}
main > section {border-top: 1px solid #ddd; margin-top: 1.5rem}
figure {margin: 0; max-width: 28rem} img {width: 100%} figcaption {color: #555; font-size: .9rem}
summary {font-weight: bold; margin-top: 2rem; cursor: pointer}
</style>"""


def render_report(model: Estimator, frame: Frame, title: str) -> str:
    """Return the report as HTML: an overview, a section for each outcome, convergence and details.

    This calls `evaluate`, which fits a second model.
    """
    frame = model._to_long_table(frame).frame
    evaluation = evaluate(model, frame, level=_COVERAGE_LEVELS)
    summary = ReportSummary(model.schema, wrap_frame(frame), evaluation)
    messages = [issue.format_message(_LIMIT_NAME) for issue in model._convergence.find_issues()]
    messages += summary.describe_warnings()
    with warnings.catch_warnings():
        for category in InputWarning, ConvergenceWarning:  # `messages` has them
            warnings.simplefilter("ignore", category)
        scheduled_frame = model.add_visits(frame) if model.schema.schedule else frame
        outcome_sections = list(_render_outcomes(model, scheduled_frame, summary))
    fragments = [
        _HTML_HEAD,
        f"<title>{escape(title)}</title><h1>{escape(title)}</h1>",
        *_render_overview(summary, messages),
        "<main>",
        *outcome_sections,
        *_render_convergence(model),
        "</main>",
        *_render_details(model, scheduled_frame, evaluation, messages[_MAX_SUMMARY_WARNINGS:]),
        "</html>\n",
    ]
    return "\n".join(fragments)


def _render_overview(summary: ReportSummary, messages: list[str]) -> Iterator[str]:
    yield '<div class="overview">'
    yield _render_list("What is missing", summary.describe_missing_values())
    yield _render_list("What was assumed and inferred", summary.describe_assumptions())
    yield _render_list("How well missing values are imputed", summary.describe_evaluation())
    sentences = messages[:_MAX_SUMMARY_WARNINGS] or ["Nothing was found."]
    if len(messages) > _MAX_SUMMARY_WARNINGS:
        sentences.append(f"{len(messages) - _MAX_SUMMARY_WARNINGS} more are listed at the end.")
    yield _render_list("What needs attention", sentences, "attention" if messages else "")
    yield "</div>"


def _render_outcomes(model: Estimator, frame: Frame, summary: ReportSummary) -> Iterator[str]:
    outcomes = [
        outcome
        for outcome in model.schema.outcomes
        if outcome.is_modeled or outcome.likelihood == "rule"
    ]
    draw = model.predict(frame)._sample_unchecked()
    for outcome in outcomes[:_MAX_OUTCOME_SECTIONS]:
        yield f"<section><h2>{escape(str(outcome.name))}</h2>"
        yield f"<p>{escape(summary.describe_outcome(outcome))}</p>"
        yield '<div class="figures">'
        yield from _render_outcome_figures(model, frame, outcome.name, draw)
        yield "</div></section>"
    if len(outcomes) > _MAX_OUTCOME_SECTIONS:
        yield f"<p>Only the first {_MAX_OUTCOME_SECTIONS} outcomes have sections of their own.</p>"


def _render_convergence(model: Estimator) -> Iterator[str]:
    sentences = model._convergence.describe_runs()
    if not sentences:
        return
    yield f"<section><h2>Convergence</h2><p>{escape(' '.join(sentences))}</p>"
    diagnostics = getattr(model, "diagnostics", None)
    if diagnostics is not None:
        yield _render_figure(
            "The sampler's chains. Converged chains overlap, and have no trend.",
            partial(plots.traces, model),
        )
        worst = diagnostics.nlargest(_MAX_DIAGNOSTIC_ROWS, "r_hat")
        sample_sizes = worst["effective_sample_size"].map("{:,.0f}".format, na_action="ignore")
        worst = worst.assign(level=worst["level"].fillna(""), effective_sample_size=sample_sizes)
        definitions = [f"{name}: {QUANTITIES[name]}" for name in worst["quantity"].unique()]
        title = f"The {len(worst)} of {len(diagnostics):,} quantities with the largest R-hat."
        rows = _format_rows(worst, list(worst))
        yield markup.format_html_table(rows, "\n".join([title, *definitions]))
    yield "</section>"


def _render_details(
    model: Estimator, frame: Frame, evaluation: Frame, remaining_messages: list[str]
) -> Iterator[str]:
    yield "<details><summary>Details for a statistician</summary>"
    if remaining_messages:
        yield _render_list("More that needs attention", remaining_messages)
    yield f"<h2>The model: {escape(model.schema.model_type)}</h2>"
    yield model.schema._repr_html_()
    yield "<h2>Errors on the held-out values</h2>"
    yield markup.format_html_table(_format_evaluation_rows(evaluation))
    yield '<div class="figures">'
    caption = "The intervals are calibrated if their coverage follows the diagonal."
    yield _render_figure(caption, partial(plots.calibration, evaluation))
    yield _render_figure("The pattern of missing values.", partial(plots.missingness, model, frame))
    yield "</div></details>"


def _render_outcome_figures(
    model: Estimator, frame: Frame, name: Any, draw: Frame
) -> Iterator[str]:
    if isinstance(model, HLVAE):
        outcome = model.schema[name]
        has_line_per_level = len(outcome.levels or ()) > 2 and outcome.kind != "ordinal"
        group_column = None if has_line_per_level else _select_group_column(model.schema)
        try:
            trajectories = model.trajectories(frame, name, group_column)
        except ConvergenceError as error:
            yield f"<p>The mean trajectory is not shown. {escape(error.problem)}</p>"
        except ValueError:
            pass  # an outcome that a rule computes, or one of an older model, may have none
        else:
            caption = "The mean trajectory if no subject had dropped out, with 90% intervals."
            if trajectories.by is not None:
                caption += " The groups are adjusted for the other covariates."
            yield _render_figure(caption, partial(plots.trajectories, trajectories))
    yield _render_figure(
        "Observed values, beside one draw of the imputed values. They differ if the subjects with "
        "missing values are unlike the others.",
        partial(plots.distributions, model, frame, name, draw=draw),
    )
    subject_id = _select_example_subject(model.schema, frame, name)
    yield _render_figure(
        "One subject's observed and imputed values.",
        partial(plots.subject, model, frame, subject_id, name),
    )


def _select_group_column(schema: Schema) -> Any:
    """Return the covariate that seems to be the treatment arm, or the first with few levels."""
    categorical_names = [
        covariate.name
        for covariate in schema.covariates
        if 1 < len(covariate.levels or ()) <= _MAX_GROUPS
    ]
    for covariate in schema.covariates[1:]:
        is_indicator = not covariate.levels and covariate.observed_range == [0, 1]
        has_groups = covariate.name in categorical_names or is_indicator
        if has_groups and _ARM_NAME_PATTERN.search(str(covariate.name)):
            return covariate.name
    return categorical_names[0] if categorical_names else None


def _select_example_subject(schema: Schema, frame: Frame, outcome_name: Any) -> Any:
    """Return the id of a subject with many observed and some missing values. It is not printed."""
    if schema.subject is None:
        return None
    table = wrap_frame(frame)
    subject = encode_subjects(schema.id_columns, table)
    missing_mask = np.isnan(schema[outcome_name].read_values(table.read_column(outcome_name)))
    observed_counts = np.bincount(subject, ~missing_mask)
    missing_counts = np.bincount(subject, missing_mask)
    scores = observed_counts * (0.1 + missing_counts.clip(max=2))
    row = scores[subject].argmax()
    return tuple(to_label(table.read_column(name).values[row]) for name in schema.id_columns)


def _format_evaluation_rows(evaluation: Frame) -> list[list[str]]:
    """Return the header and the rows of `evaluation` as text, with only the 90% coverage."""
    names = [
        name
        for name in evaluation.columns
        if not name.startswith("coverage") or name == "coverage 0.9"
    ]
    return _format_rows(evaluation, names)


def _format_rows(frame: Frame, names: list[str]) -> list[list[str]]:
    """Return the header and the rows of the columns `names` as text."""

    def format_cell(value: Any) -> str:
        return f"{value:.3g}".replace("nan", "") if isinstance(value, float) else str(value)

    header = [name.replace("_", " ") for name in names]
    rows = zip(*(frame[name] for name in names), strict=True)
    return [header, *(list(map(format_cell, row)) for row in rows)]


def _render_list(heading: str, sentences: Iterable[str], css_class: str = "") -> str:
    items = "".join(f"<li>{escape(sentence)}</li>" for sentence in sentences)
    return f'<section class="{css_class}"><h2>{heading}</h2><ul>{items}</ul></section>'


def _render_figure(caption: str, plot_fn: Callable[..., Any]) -> str:
    """Return a figure with an embedded PNG image, in which no label can be parsed as markup."""
    figure = Figure(figsize=(5, 3.8), layout="constrained")
    plot_fn(ax=figure.subplots())
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    encoded = base64.b64encode(buffer.getvalue()).decode()
    image = f'<img alt="{escape(caption)}" src="data:image/png;base64,{encoded}">'
    return f"<figure>{image}<figcaption>{escape(caption)}</figcaption></figure>"
