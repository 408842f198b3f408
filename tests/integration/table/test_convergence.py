"""Diagnostics and refusals: of the shared fit, and of stored models with synthetic traces."""

import pickle
import warnings
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from pandas.testing import assert_frame_equal

import hlvae_jax as hl
from hlvae_jax import core
from hlvae_jax.core.copula.diagnostics import QUANTITIES, Status
from hlvae_jax.interrupts import InterruptedFit
from hlvae_jax.table.estimators import simulated_auxiliary
from hlvae_jax.table.results.convergence import Convergence
from tests.cli_support import VISITS
from tests.frames import OUTCOMES
from tests.paths import STORED
from tests.synthetic_traces import load_with_run, replace_training, set_run

pytestmark = pytest.mark.filterwarnings(
    "error::hlvae_jax.ConvergenceWarning", "ignore:.*earlier release"
)

FRAME = VISITS[:12].assign(glucose=lambda rows: rows["glucose"].mask(rows.index % 2 > 0))
FRAME_WITHOUT_AGE = FRAME.assign(age=FRAME["age"].mask(FRAME["id"] == "P00"))
FAILURES = (0, "trend"), (2, "log_std"), (0, "mean")
KEY_NAMES = ["column", "level", "quantity"]


def estimate_mean(completed):
    return completed["glucose"].mean(), completed["glucose"].sem() ** 2


CHECKED_CALLS = {
    "sample": lambda model: model.predict(FRAME).sample(1),
    "tipping_points": lambda model: model.predict(FRAME).tipping_points(
        estimate_mean, "glucose", "sex", {"f": [0]}, n=2
    ),
    "generate": lambda model: model.generate(FRAME),
    "trajectories": lambda model: model.trajectories(FRAME, "glucose"),
    "curve": lambda model: model.effects().curve("glucose", "sex"),
}


def test_the_default_fit_converges(model):
    diagnostics = model.diagnostics
    assert list(diagnostics["column"].unique()) == list(OUTCOMES)
    assert set(diagnostics["quantity"]) == set(QUANTITIES)
    assert diagnostics["converged"].all()
    assert (diagnostics["monte_carlo_error"] < diagnostics["std"] / 3).all()
    assert model._convergence.main.status == Status.CONVERGED
    # The outcomes share a random intercept, which dominates the variance of glucose.
    means = diagnostics.query("column == 'glucose'").set_index("quantity")["mean"]
    assert 0.7 < means["autocorrelation"] < 1


def test_diagnostics_label_each_variable_quantity_and_survive_saving(tmp_path):
    model = load_with_run(Status.NOT_CONVERGED, FAILURES, [(0, "effect")])
    diagnostics = model.diagnostics
    statistics = ["mean", "std", "r_hat", "effective_sample_size", "monte_carlo_error"]
    assert list(diagnostics) == [*KEY_NAMES, *statistics, "converged"]
    row_counts = diagnostics["column"].value_counts().to_dict()
    assert row_counts == {"glucose": 6, "events": 6, "smoker": 6, "stage": 6, "age": 5}
    assert diagnostics.query("not converged")[KEY_NAMES].fillna("").to_numpy().tolist() == [
        ["glucose", "", "mean"],
        ["glucose", "", "trend"],
        ["smoker", "no", "log_std"],
        ["age", "", "effect"],
    ]
    expected = core.summarize_traces(model.fitted.state.buffers["joint"]["traces"]["trend"])
    np.testing.assert_allclose(diagnostics.query("quantity == 'trend'")[statistics][:4].T, expected)
    model.save(tmp_path / "model")
    assert_frame_equal(hl.load(tmp_path / "model").diagnostics, diagnostics)


def test_a_categorical_column_has_a_row_for_each_level_with_a_latent():
    schema, model, _ = hl.load(STORED / "v2-hlvae.hlvae").fitted
    outcomes = [replace(schema["smoker"], levels=[10, 20, 30]), schema["glucose"]]
    heads = [core.likelihoods.Categorical([0], [3]), core.likelihoods.Gaussian([1])]
    buffers = {"marginal_transforms": {"level": np.array([2, 0, -1])}}
    set_run(buffers, Status.CONVERGED)
    frame = Convergence(
        replace(schema, outcomes=outcomes),
        core.Joint(core.Likelihood(heads), model.prior),
        core.TrainState({}, {"joint": buffers}, ()),
    ).build_frame()
    labels = frame.query("quantity == 'mean'")[["column", "level"]].to_numpy().tolist()
    assert labels == [["smoker", 30], ["smoker", 10], ["glucose", None]]


@pytest.mark.parametrize(
    ("build_model", "reason"),
    [
        (lambda: hl.HLVAE("id", "date"), "not fitted"),
        (lambda: hl.load(STORED / "v2-hlvae.hlvae"), "recorded no traces. Fit it again"),
        (lambda: hl.load(STORED / "v1-hlvae.hlvae"), "only the copula model.*autoencoder"),
        (lambda: hl.load(STORED / "v2-icdkgp.hlvae"), "only the copula model.*ICDKGP"),
        (lambda: load_with_run(Status.INTERRUPTED, None), "without interrupting"),
        (lambda: load_with_run(Status.TRUNCATED, None), "higher max_epochs"),
    ],
)
def test_a_model_without_traces_has_no_diagnostics_attribute(build_model, reason):
    model = build_model()
    assert not hasattr(model, "diagnostics")
    with pytest.raises(AttributeError, match=reason):
        model.diagnostics  # noqa: B018


@pytest.mark.parametrize("status", Status)
def test_repr_states_only_a_failure_to_converge(status):
    model = load_with_run(status)
    for text in repr(model), model._repr_html_():
        assert ("The sampler" in text) == (status != Status.CONVERGED)


@pytest.mark.parametrize("call", CHECKED_CALLS.values(), ids=CHECKED_CALLS)
def test_a_result_that_needs_the_posterior_raises_or_in_a_quick_trial_warns(call):
    with pytest.raises(hl.ConvergenceError, match=r"'glucose' \(trend: R-hat .*max_epochs"):
        call(load_with_run(Status.NOT_CONVERGED, FAILURES))
    with pytest.raises(hl.ConvergenceError, match="Fit again without interrupting"):
        call(load_with_run(Status.INTERRUPTED, None))
    for failures in FAILURES, None:
        with pytest.warns(hl.ConvergenceWarning, match="lowered step limit") as caught:
            assert call(load_with_run(Status.TRUNCATED, failures)) is not None
        assert [warning.filename for warning in caught] == [__file__]
    assert call(load_with_run(Status.CONVERGED)) is not None


def test_the_error_lists_the_failures_worst_first_and_can_be_pickled():
    model = load_with_run(Status.NOT_CONVERGED, FAILURES)
    with pytest.raises(hl.ConvergenceError) as caught:
        model.predict(FRAME).sample(1)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.columns, error.status) == (["glucose", "smoker"], Status.NOT_CONVERGED)
    trend, log_std, mean = model.diagnostics["r_hat"].nlargest(3)
    assert str(error) == (
        "The sampler reached its step limit before it converged, in column 'glucose' "
        f"(trend: R-hat {trend:.2f}, mean: R-hat {mean:.2f}), level 'no' of column 'smoker' "
        f"(log_std: R-hat {log_std:.2f}). Its draws and standard errors are unreliable. "
        "Fit again with a higher max_epochs (the limit is 50 steps per epoch and stage), "
        "or remove or recode those columns."
    )


def test_the_message_of_many_failures_is_abbreviated():
    model = load_with_run(Status.NOT_CONVERGED, file_name="v2-hlvae-rules.hlvae")
    for traces in model.fitted.state.buffers["joint"]["traces"].values():
        traces[0] += 5
    (issue,) = model._convergence.find_issues()
    assert len(issue.columns) == 13
    assert (str(issue).count("R-hat"), str(issue).count("and 3 more)")) == (15, 5)
    assert ") and 8 more." in str(issue)


@pytest.mark.parametrize("status", [Status.NOT_CONVERGED, Status.TRUNCATED])
def test_a_result_for_one_outcome_needs_only_its_own_quantities(status):
    model = load_with_run(status, [(1, "trend")], [(0, "mean")])
    expected = hl.load(STORED / "v2-hlvae.hlvae").trajectories(FRAME, "glucose").means
    assert_frame_equal(model.trajectories(FRAME, "glucose").means, expected)
    assert len(model.effects().curve("glucose", "sex")) == 2


def test_a_derived_outcome_needs_the_quantities_of_its_source():
    model = load_with_run(Status.NOT_CONVERGED, [(3, "mean")], file_name="v2-hlvae-rules.hlvae")
    frame = pd.read_csv(STORED / "rules.csv").fillna({"entry": 25})
    with pytest.raises(hl.ConvergenceError, match="column 'a'"):
        model.trajectories(frame, "left")


def test_the_auxiliary_model_is_checked_only_if_a_covariate_is_missing():
    model = load_with_run(Status.CONVERGED, auxiliary_failures=[(0, "mean")])
    assert model.predict(FRAME).sample(1)[0]["glucose"].notna().all()
    with pytest.raises(hl.ConvergenceError, match=r"missing covariates .* column 'age'"):
        model.predict(FRAME_WITHOUT_AGE).sample(1)


def test_reference_based_draws_check_the_refitted_model(monkeypatch):
    refitted = load_with_run(Status.NOT_CONVERGED, FAILURES).fitted.state
    monkeypatch.setattr(core, "fit_joint", lambda *_: refitted)
    prediction = load_with_run(Status.CONVERGED).predict(FRAME)
    events = FRAME.loc[[2], ["id", "date"]]
    with pytest.raises(hl.ConvergenceError, match=r"The refit .*unreliable\. Remove or recode"):
        prediction.sample(1, reference={"sex": "m"}, events=events)


@pytest.mark.parametrize("status", [Status.NOT_CONVERGED, Status.INTERRUPTED, Status.TRUNCATED])
def test_predictions_are_never_refused(status):
    def compute_results(model):
        prediction = model.predict(FRAME)
        frames = [prediction.point, prediction.filled, *prediction.interval()]
        return [
            *frames,
            prediction.probabilities("stage"),
            prediction.risk("glucose", above=9, n=2),
        ]

    model = load_with_run(status, FAILURES)
    expected = compute_results(hl.load(STORED / "v2-hlvae.hlvae"))
    for actual_frame, expected_frame in zip(compute_results(model), expected, strict=True):
        assert_frame_equal(actual_frame, expected_frame)
    assert hl.plots.distributions(model, FRAME, "glucose", ax=Figure().subplots()).patches


def test_the_panel_for_imputing_a_new_covariate_needs_no_convergence(monkeypatch):
    model = load_with_run(Status.NOT_CONVERGED, FAILURES)
    monkeypatch.setattr(simulated_auxiliary, "_SUBJECT_COUNT", 8)
    panel = simulated_auxiliary._simulate_panel(jax.random.key(0), *model.fitted)
    assert np.isfinite(panel.data.values).all()


def test_array_draws_are_refused_unless_the_state_is_traced():
    estimator = load_with_run(Status.NOT_CONVERGED, FAILURES)
    _, model, state = estimator.fitted
    data = estimator.to_core(FRAME).data
    key = jax.random.key(0)
    for call in (
        lambda: core.sample(key, model, state, data),
        lambda: core.samples(model, state, data, key),
        lambda: core.generate(key, model, state, data.covariates, data.subject),
        jax.jit(lambda: model.check_convergence(state)),
    ):
        with pytest.raises(core.ConvergenceError, match=r"column 0 \(trend.*most_steps"):
            call()
    copula_state = core.TrainState({}, {"joint": state.buffers["joint"]}, ())
    assert jax.jit(model.check_convergence)(copula_state) is None
    assert np.isfinite(model.condition(state, data).sample(key)).all()


@pytest.mark.parametrize(
    ("status", "failures", "auxiliary_failures", "expected"),
    [
        (Status.CONVERGED, (), (), []),
        (Status.TRUNCATED, FAILURES, (), []),
        (Status.NOT_CONVERGED, FAILURES, [(0, "mean")], [["glucose", "smoker"], ["age"]]),
    ],
)
def test_fit_warns_at_the_default_step_limit(
    status, failures, auxiliary_failures, expected, monkeypatch
):
    model = load_with_run(status, failures, auxiliary_failures)
    replace_training(monkeypatch, model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        model.fit(VISITS)
    assert [warning.message.columns for warning in caught] == expected
    assert all(warning.filename == __file__ for warning in caught)


def test_the_warning_of_an_interrupted_sampler_has_the_remedy(monkeypatch):
    model = load_with_run(Status.INTERRUPTED, None)
    replace_training(monkeypatch, model, interrupted=True)
    with pytest.warns(InterruptedFit, match="Fit again without interrupting"):
        model.fit(VISITS)


def test_the_trace_plot_shows_the_worst_quantities_or_the_selected_one():
    model = load_with_run(Status.NOT_CONVERGED, FAILURES)
    ax = hl.plots.traces(model, ax=Figure().subplots())
    labels = ax.get_yticklabels()
    assert [label.get_text().split("\n")[:2] for label in labels[:3]] == [
        ["glucose", "trend"],
        ["smoker = no", "log_std"],
        ["glucose", "mean"],
    ]
    assert [label.get_color() == "C3" for label in labels] == [True, True, True, False]
    assert len(ax.lines) == 16

    ax = hl.plots.traces(model, "events", "effect", ax=Figure().subplots())
    expected = model.fitted.state.buffers["joint"]["traces"]["effect"][..., 1]
    np.testing.assert_array_equal([line.get_ydata() for line in ax.lines], expected)
    with pytest.raises(ValueError, match=r"column='cost' has no trace.*'glucose', 'events'"):
        hl.plots.traces(model, "cost")
    with pytest.raises(ValueError, match="quantity='correlation' has no trace"):
        hl.plots.traces(model, "age", "correlation")


def test_a_non_finite_draw_is_unconverged_and_can_be_plotted():
    model = load_with_run(Status.NOT_CONVERGED)
    traces = model.fitted.state.buffers["joint"]["traces"]
    traces["mean"][0, 0, 0] = np.inf
    traces["trend"][..., 0] = np.nan
    with pytest.raises(hl.ConvergenceError, match="mean: R-hat inf, trend: R-hat inf"):
        model.predict(FRAME).sample(1)
    assert "largest R-hat inf" in model._convergence.describe_runs()[0]
    assert len(hl.plots.traces(model, ax=Figure().subplots()).lines) == 16
