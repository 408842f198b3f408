"""The ICDKGP estimator."""

from dataclasses import KW_ONLY, asdict, dataclass, replace
from typing import Any

import jax
import numpy as np

from hlvae_jax import core
from hlvae_jax.core import icdkgp
from hlvae_jax.core.icdkgp.api import MIN_ROW_COUNT
from hlvae_jax.core.icdkgp.common import link_functions
from hlvae_jax.core.icdkgp.common.model import BaseModel
from hlvae_jax.core.marginals.box_cox import BoxCox
from hlvae_jax.table.encoding import schedule
from hlvae_jax.table.encoding.panel import Panel, detect_replicates, read_panel
from hlvae_jax.table.estimators.estimator import (
    CheckpointDirectory,
    Estimator,
    Fitted,
    Json,
    TrainingResult,
)
from hlvae_jax.table.frames.adapters import Frame, Table, wrap_frame
from hlvae_jax.table.frames.column import format_list
from hlvae_jax.table.frames.numerals import parse_number
from hlvae_jax.table.results.prediction import Prediction
from hlvae_jax.table.schema import kinds
from hlvae_jax.table.schema.inference import longitudinal
from hlvae_jax.table.schema.inference.column_checks import classify_passthrough
from hlvae_jax.table.schema.inference.covariate_statistics import fit_input_encoder
from hlvae_jax.table.schema.inference.covariates import with_scaling
from hlvae_jax.table.schema.inference.table_schema import infer_schema
from hlvae_jax.table.schema.outcome import Outcome
from hlvae_jax.table.schema.schema import Schema
from hlvae_jax.table.schema.subjects import encode_subjects, parse_id_columns

FORMS = {"default": icdkgp.Form(), "paper": icdkgp.PAPER}
_TARGET_COLUMN = "y"
_STANDARDIZED_KIND = kinds.Real(likelihood="student_t")
_MAX_ZERO_FRACTION = 0.2  # with more zeros, a logarithm would only separate them from the rest


class _LinkedPrediction(Prediction):
    """The prediction of an outcome that is a Student t on its link scale, and may be rounded."""

    @staticmethod
    def _predict_points(
        schema: Schema, model: Any, state: core.TrainState, latents: Any
    ) -> np.ndarray:
        (outcome,) = schema.outcomes
        if outcome.link is None:
            return core.predict(model, state, latents)
        mean = link_functions.compute_linked_mean(state, latents, outcome.from_model)
        return outcome.to_model(mean)

    def _compute_log_densities(self, values: np.ndarray) -> np.ndarray:
        """Give an integer the probability of the values that round or are clipped to it."""
        (outcome,) = self._schema.outcomes
        if not outcome.is_integer:
            return super()._compute_log_densities(values)
        integers = outcome.from_model(values).round()
        minimum, maximum = outcome.bounds
        lower = np.where(integers <= minimum, -np.inf, outcome.to_model(integers - 0.5))
        upper = np.where(integers >= maximum, np.inf, outcome.to_model(integers + 0.5))

        def compute_log_probability(model: Any, *arguments: Any) -> np.ndarray:
            return link_functions.compute_interval_log_probability(*arguments)

        return self._task.main.compute_summary(compute_log_probability, lower, upper)

    def _compute_log_jacobian(self, outcome: Outcome, values: np.ndarray) -> np.ndarray:
        if outcome.is_integer:  # a probability needs no change of variables
            return np.zeros(np.shape(values))
        log_slope = BoxCox(*outcome.link or ()).compute_log_jacobian(outcome.from_model(values))
        return np.log(outcome.scale) - log_slope


@dataclass(eq=False, repr=False)
class ICDKGP(Estimator):
    """Predicts one numeric outcome from many covariates and from the subject's other visits.

    Parameters
    ----------
    subject, time
        The names of those columns. `subject=None` means one series.
    covariates
        Names, or a dict of kinds, or None for all other columns. They may have missing values.
    outcome
        A name, or a dict of one name and its kind. None takes `y` from `fit(frame, y)`.
    form
        "default", or "paper", or a `core.icdkgp.Form`.
    max_epochs
        The maximum number of epochs, of 20 steps, in each stage of training.
    progress
        Whether to show a progress bar. By default it shows on a terminal or in a notebook.
    seed, learning_rate
        The source of all randomness, and the learning rate of Adam.

    Attributes
    ----------
    history
        After `fit`, the training loss and the validation loss of each epoch in each stage.

    Examples
    --------
    >>> study = pd.DataFrame(datasets.correlated_study(smooth=False).columns)
    >>> study["y"] = study["y"].mask(np.random.default_rng(0).random(len(study)) < 0.3)
    >>> one = hl.ICDKGP(subject="id", time="visit", outcome="y").fit(study)
    >>> list(one.schema)
    ['y']
    """

    outcome: Any = None
    _: KW_ONLY
    form: str | icdkgp.Form = "default"
    seed: int = 0
    learning_rate: float = 0.01
    max_epochs: int = 100
    progress: bool | None = None

    _prediction_class = _LinkedPrediction

    @property
    def parts(self) -> list[str]:
        """Those retained of "jumps", "gp", "correction", or the paper's "mean" and "clusters"."""
        buffers = self.fitted.state.buffers
        enabled_parts = [name for name, is_enabled in buffers["on"].items() if is_enabled]
        if "correction" in buffers:
            enabled_parts.append("correction")
        return enabled_parts

    def clusters(self, frame: Frame) -> Frame:
        """Group the subjects by their predicted trajectories and the relevant covariates.

        The number of clusters is found in training, and may be 1. If the subjects form none, rows
        are grouped instead. In the paper's model, a row has its nearest inducing centre.

        Parameters
        ----------
        frame
            A frame with the columns that `fit` received.

        Returns
        -------
        For each row its "cluster", numbered from 0, and its "score" for that cluster.

        Examples
        --------
        >>> list(one.clusters(study))  # continuing from the class's example
        ['cluster', 'score']
        """
        schema, model, state = self.fitted
        table = self._read_table(frame)
        if not model.has_trained_clusters(state.buffers):
            raise ValueError(
                "This model's clusters were never trained. Fit it again, and let the fit finish."
            )
        scores = np.empty((0, 1))
        if len(table):
            panel = read_panel(schema, table)
            components = core.infer_latents(model, state, panel.data)
            scores = model.compute_cluster_scores(state.buffers, panel.data, components)
            scores = scores[panel.sorted_indices]
        return table.build_aligned_frame(
            {"cluster": scores.argmax(1), "score": scores.max(1).astype(float)}
        )

    def _read_table(self, frame: Frame, y: Any = None) -> Table:
        """Wrap `frame`. With no `outcome`, the column "y" is `y`, the frame's, or all missing."""
        table = wrap_frame(frame)
        if self.outcome is not None:
            return table
        if y is None and (_TARGET_COLUMN in table.column_names or not self._fitted):
            return table
        if y is not None and _TARGET_COLUMN in table.column_names:
            raise ValueError(
                f"y was passed, but the frame has a column {_TARGET_COLUMN!r}. Rename it."
            )
        values = np.full(len(table), np.nan) if y is None else np.asarray(y).ravel()
        if len(values) != len(table):
            raise ValueError(f"y has {len(values)} values for {len(table)} rows. Pass one per row.")
        return wrap_frame(table.assign_columns({_TARGET_COLUMN: table.build_series(values)}))

    def _prepare_data(self, table: Table) -> tuple[Schema, Panel]:
        self._require_positive("learning_rate", "max_epochs")
        if not isinstance(self.form, icdkgp.Form) and self.form not in FORMS:
            raise ValueError(f"form must be 'default', 'paper' or a Form, not {self.form!r}.")
        schema = self._decide_schema(table)
        panel = read_panel(schema, table)
        inputs = fit_input_encoder(schema.covariates, panel.data)
        encoded = inputs.encode_dataset(schema.covariates, panel.data)
        schema = replace(
            schema, input_encoder=inputs, schedule=schedule.detect_schedule(schema, table)
        )
        return schema, replace(panel, data=encoded)

    def _train_model(
        self, schema: Schema, panel: Panel, checkpoints: CheckpointDirectory = None
    ) -> TrainingResult:
        form = FORMS[self.form] if isinstance(self.form, str) else self.form
        (outcome,) = schema.outcomes
        state, stages = icdkgp.fit(
            jax.random.key(self.seed),
            form,
            panel.data,
            n_inputs=schema.input_encoder.input_count if schema.input_encoder else None,
            epochs=self.max_epochs,
            learning_rate=self.learning_rate,
            progress=self.progress,
            checkpoints=checkpoints,
            units=outcome.from_model if outcome.link else None,
        )
        return Fitted(schema, icdkgp.Model(form), state), stages

    def _decide_schema(self, table: Table) -> Schema:
        outcomes = self._parse_outcomes()
        if len(outcomes) != 1:
            raise ValueError(
                f"ICDKGP predicts one outcome, but outcome={self.outcome!r}. Name one column, or "
                "use HLVAE for several."
            )
        for kind in filter(None, outcomes.values()):
            if kind.likelihood not in (None, "student_t", "lognormal"):
                raise ValueError(
                    f"ICDKGP cannot use the likelihood {kind.likelihood!r}: it has a Student t, "
                    "on a scale that it learns. Omit that option."
                )
        covariates = self.covariates
        passthrough: list[Any] = []
        if covariates is None:
            covariates, passthrough = self._select_default_covariates(table)
        schema = infer_schema(
            table, self.subject, self.time, covariates, outcomes, is_additive=False
        )
        schema = detect_replicates(replace(schema, passthrough=passthrough), table)

        # Select the link from the outcome's inferred scale, and then survey it on the link scale.
        data = read_panel(schema, table, allow_censoring=False).data
        (outcome,) = longitudinal.fit_outcome_transforms(schema, data, outcomes).outcomes
        schema = replace(schema, outcomes=[_to_linked_outcome(outcome, table)])
        data = read_panel(schema, table).data
        return longitudinal.fit_outcome_transforms(
            schema, data, dict.fromkeys(schema, _STANDARDIZED_KIND)
        )

    def _select_default_covariates(self, table: Table) -> tuple[list[Any], list[Any]]:
        """Return the other columns that are valid inputs, and (name, content) for the rest."""
        reserved_names = *parse_id_columns(self.subject), self.time, *self._parse_outcomes()
        subject = encode_subjects(parse_id_columns(self.subject), table)
        covariates = []
        passthrough = []
        for name in table.column_names:
            if name in reserved_names:
                continue
            content = classify_passthrough(table.read_column(name), None, subject)
            # The blanks of a tick box are flagged, and never imputed, so it is a valid input.
            if content in (None, "tick box"):
                covariates.append(name)
            else:
                passthrough.append((name, content))
        return covariates, passthrough

    def _parse_outcomes(self) -> dict[Any, kinds.Kind | None]:
        outcome = _TARGET_COLUMN if self.outcome is None else self.outcome
        return kinds.parse_declarations([outcome] if isinstance(outcome, int) else outcome)

    def _to_json(self, model: BaseModel) -> tuple[Json, Json]:
        form = self.form if isinstance(self.form, str) else asdict(self.form)
        outcome = None if self.outcome is None else kinds.to_json(self._parse_outcomes())
        return {"outcome": outcome, "form": form}, asdict(model.form)

    @staticmethod
    def _from_json(schema: Schema, settings: Json, description: Json) -> tuple[Json, Any]:
        ((name, kind),) = (kinds.from_json(settings["outcome"]) or {None: None}).items()
        form = settings["form"]
        form = form if isinstance(form, str) else icdkgp.Form(**form)
        model = icdkgp.Model(icdkgp.Form(**description))
        return {"outcome": {name: kind} if kind else name, "form": form}, model


def _to_linked_outcome(outcome: Outcome, table: Table) -> Outcome:
    """Return `outcome` standardized on its link scale. Its kind still bounds and rounds values."""
    column = table.read_column(outcome.name).drop_missing_codes(outcome.missing)
    if outcome.levels is not None:
        if (
            not outcome.is_kind_inferred
            or column.is_ordered
            or None in map(parse_number, outcome.levels)
        ):
            raise ValueError(
                f"The outcome {outcome.name!r} holds the labels {format_list(outcome.levels)}, but "
                "ICDKGP predicts numbers. Recode it as numbers with no kind, or use HLVAE."
            )
        numbers = column.to_numbers()
        kind = "count" if (numbers % 1 == 0).all() else "bounded"
        outcome = replace(
            outcome, kind=kind, levels=None, low=float(numbers.min()), high=float(numbers.max())
        )
    values = np.sort(column.to_numbers())
    if len(values) < MIN_ROW_COUNT:
        raise ValueError(
            f"The outcome {outcome.name!r} has {len(values)} values, and ICDKGP needs at least "
            f"{MIN_ROW_COUNT}. Pass more rows."
        )
    lower_bound = outcome.low or 0.0
    link = _select_link(outcome.power, lower_bound, values)
    linked_values = BoxCox(*link or ()).forward(values)
    floor = None
    if outcome.kind == "positive" and not link:
        floor = (lower_bound + values[0]) / 2
    outcome = replace(
        outcome,
        power=1.0,
        linear_tail_start=None,
        outlier_threshold=None,
        atoms=[],
        link=link,
        min_prediction=floor,
        likelihood="student_t",
        reason=outcome.reason.split(";")[0],
    )
    return with_scaling(outcome, linked_values.mean(), linked_values.std(), values)


def _select_link(power: float, lower_bound: float, sorted_values: np.ndarray) -> list[float] | None:
    """Return the power and the origin of a Box-Cox link, or None for the identity."""
    is_at_bound = sorted_values <= lower_bound
    if power >= 1 or is_at_bound.mean() >= _MAX_ZERO_FRACTION:
        return None
    origin = lower_bound
    if is_at_bound[0]:  # the origin must lie below every value
        origin -= float((sorted_values[~is_at_bound][0] - lower_bound) / 2)
    return [power, origin]
