"""The HL-VAE estimator."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from hlvae_jax import core
from hlvae_jax.core.backend.threads import run_in_thread
from hlvae_jax.core.gp import basis
from hlvae_jax.core.predictive.anova import sample_stratified_rows
from hlvae_jax.core.predictive.pooling import check_probability
from hlvae_jax.table.encoding import auxiliary, custom, design, schedule
from hlvae_jax.table.encoding.custom import Custom
from hlvae_jax.table.encoding.panel import Panel, detect_replicates, read_panel
from hlvae_jax.table.estimators.estimator import (
    CheckpointDirectory,
    Columns,
    Estimator,
    Fitted,
    Json,
    TrainingResult,
)
from hlvae_jax.table.estimators.simulated_auxiliary import fit_simulated_auxiliary
from hlvae_jax.table.frames import wide
from hlvae_jax.table.frames.adapters import Frame, Table, build_empty_table, wrap_frame
from hlvae_jax.table.results.effects import Effects
from hlvae_jax.table.results.prediction import Prediction
from hlvae_jax.table.results.trajectories import Trajectories, estimate_trajectories
from hlvae_jax.table.rules import parse
from hlvae_jax.table.rules.fitting.resolve import mask_redundant_cells, resolve_rules
from hlvae_jax.table.schema import kinds
from hlvae_jax.table.schema.inference import longitudinal
from hlvae_jax.table.schema.inference.covariate_statistics import fit_covariate_distribution
from hlvae_jax.table.schema.inference.table_schema import infer_schema
from hlvae_jax.table.schema.schema import Schema
from hlvae_jax.table.schema.subjects import parse_id_columns

_EFFECT_ROWS = 2048  # over which effects are averaged


class Arrays(NamedTuple):
    """The result of `HLVAE.to_core`."""

    model: core.Model
    state: core.TrainState | None
    data: core.Dataset
    rows: np.ndarray
    schema: Schema


@dataclass(eq=False, repr=False)
class HLVAE(Estimator):
    """Imputes and forecasts the outcomes of a long table, one row per visit.

    Parameters
    ----------
    subject, time
        The names of those columns. `subject=None` means one series, and a list such as
        ["site", "id"] names one subject together. Time holds numbers, dates, durations, or
        labels such as "Week 2".
    covariates
        Columns that the outcomes' trajectories depend on: names, or a dict of kinds.
    outcomes
        A dict of kinds, or names whose kinds are inferred, or None for all other columns.
    formula
        The additive prior, such as "ca(id) + se(age) + ca(id)*exp(age)". None builds one.
    rules
        In addition to those that `fit` detects: "bmi = weight / height**2", "constant(x)",
        "never_falls(x)", "never_rises(x)", 'x = 0 if label == "no"', 'skipped(x) if label == "no"'
        or 'terminal(status == "dead")'. "free(x)" infers none for a column, and "free()" none at
        all.
    wide
        Whether frames may have a row for each subject, and columns such as score_1 and score_2.
        `time` then names their suffix, and a measure is named by its stem.
    inference
        "structured", or the paper's "minibatch" (Eq. 6) or "exact". Only "exact" keeps the
        training rows' covariates and encodings, in the model and in its file.
    batch_size
        Subjects per step of a VAE (rows, without subject terms). By default, about 256 rows.
    max_epochs
        The maximum number of epochs, of 50 steps, in each stage of training. Raise it if the
        sampler does not converge. Lower it only for a quick trial, whose draws then warn.
    progress
        Whether to show a progress bar. By default it shows on a terminal or in a notebook.
    custom
        User-defined heads, kernels or networks, in a `Custom`.
    seed
        The same seed and rows give the same fit, in any row order.
    learning_rate
        The networks' learning rate. If training diverges, `DivergenceError` gives the epoch.

    Attributes
    ----------
    history
        After `fit`, each epoch's loss: that of the model ("training"), and that of the residual
        network on its training subjects ("refinement") and on the held-out ones ("refinement
        validation"). A small study has no residual network, and so only the first.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> import hlvae_jax as hl
    >>> from hlvae_jax import datasets
    >>> frame = pd.DataFrame(datasets.clinical_cohort(200).columns)
    >>> model = hl.HLVAE("id", "year", ["entry_age", "group"], ["scan_1", "lab_1", "grade_1"])
    >>> prediction = model.fit(frame).predict(frame)
    """

    outcomes: Columns = None
    _: KW_ONLY
    formula: str | None = None
    rules: str | Sequence[str] | None = None
    wide: bool = False
    inference: str = "structured"
    seed: int = 0
    batch_size: int | None = None
    learning_rate: float = 0.01
    max_epochs: int = 100
    progress: bool | None = None
    custom: Custom | None = None

    # The last simulated auxiliary model: the source fit, the covariate names, and the result.
    _auxiliary_cache: tuple[Any, Any, Any] = field(default=(None, None, None), init=False)

    def effects(self, frame: Frame | None = None, *, level: float = 0.9) -> Effects:
        """Return each prior term's effect on each outcome, with a band, and its variance fraction.

        Effects are averaged over the covariates of `frame`, or by default over rows drawn from a
        summary of the training covariates. The frames in the result are then pandas frames.

        Parameters
        ----------
        frame
            The rows to average over. Without it, the results are pandas frames.
        level
            The confidence level of the bands.

        Returns
        -------
        `Effects`.

        Examples
        --------
        >>> list(model.effects().shares)
        ['outcome', 'term', 'share']
        """
        check_probability("level", level)
        schema, model, state = self._unwrap_ensemble()
        if not model.has_mean_function(state) or schema.covariate_distribution is None:
            raise ValueError(
                "effects needs the default inference. Fit with inference='structured'."
            )
        if any(map(basis.uses_nystrom_features, model.prior.population.factors)):
            raise ValueError(
                "effects cannot separate a custom population kernel from the other terms."
            )
        if frame is None:
            rows = schema.covariate_distribution.sample_rows(_EFFECT_ROWS)
            return Effects(schema, model, state, rows, build_empty_table(), level)
        table = self._read_table(frame)
        if not len(table):
            raise ValueError("The frame has no rows to average over. Leave it out.")
        rows = read_panel(schema, table).data.covariates
        return Effects(
            schema, model, state, sample_stratified_rows(rows, _EFFECT_ROWS), table, level
        )

    def trajectories(
        self,
        frame: Frame,
        outcome: Any,
        by: Any = None,
        *,
        reference: Any = None,
        times: Any = None,
        level: float = 0.9,
    ) -> Trajectories:
        """Return each group's mean trajectory, and its contrast with a reference group.

        The means are in the outcome's units, and are standardized: all of the frame's subjects are
        assigned to each group in turn, with their other covariates unchanged. They are the means of
        a study without dropout.

        Parameters
        ----------
        frame, outcome, by
            Rows like those of `fit`, a column, and the covariate that defines the groups.
        reference
            One of the groups. By default one called placebo or control, or else the first.
        times
            By default the schedule, or else twelve that span most of the rows.
        level
            The confidence level of the intervals, which are pointwise in time.

        Returns
        -------
        `Trajectories`.

        Examples
        --------
        >>> list(model.trajectories(frame, "lab_1", by="group").contrasts)
        ['group', 'year', 'contrast', 'standard_error', 'lower', 'upper', 'p_value']
        """
        check_probability("level", level)
        if not self._unwrap_ensemble().model.supports_marginal_means:
            raise ValueError("trajectories needs the copula model. Fit with the default inference.")
        table = self._read_table(frame)
        if not len(table):
            raise ValueError("The frame has no rows to average over. Pass those of the study.")
        task = self._build_prediction(table)._task
        return estimate_trajectories(task, outcome, by, reference, times, level)

    def embed(self, frame: Frame) -> tuple[Frame, Frame]:
        """Return each row's latents, given all of its subject's observed cells.

        Parameters
        ----------
        frame
            Rows like those of `fit`.

        Returns
        -------
        Frames of the posterior means and standard deviations. Both have the subject, the time, and
        a column "z<number>" for each latent. Its name ends with that of its outcome, unless it is
        shared.

        Examples
        --------
        >>> mean, std = model.embed(frame)
        >>> list(mean)[:3]
        ['id', 'year', 'z0 scan_1']
        """
        schema, model, state = self._unwrap_ensemble()
        table = self._read_table(frame)
        latent_names = []
        for latent_index, column_index in enumerate(model.list_latent_columns(state)):
            suffix = "" if column_index is None else f" {schema.modelled[column_index].name}"
            latent_names.append(f"z{latent_index}{suffix}")
        moments = np.empty((2, 0, len(latent_names)))
        if len(table):
            panel = read_panel(schema, table)
            mean, variance = model.compute_latent_moments(state, panel.data)
            moments = np.array([mean, np.sqrt(variance)], float)[:, panel.sorted_indices]
        key_names = [*schema.id_columns, schema.time.name]
        keys = {name: table.take_rows(name, np.arange(len(table))) for name in key_names}

        def build_frame(values: np.ndarray) -> Frame:
            return table.build_aligned_frame(keys | dict(zip(latent_names, values.T, strict=True)))

        return build_frame(moments[0]), build_frame(moments[1])

    def to_core(self, frame: Frame, *, train: bool = False) -> Arrays:
        """Return this estimator's VAE and arrays, for the pure functions of `core`.

        Parameters
        ----------
        frame
            Before `fit`, it also decides the schema, just as `fit` would.
        train
            Whether to train the VAE on `frame`, if `fit` has not. The default fit needs no encoder,
            and so trains none.

        Returns
        -------
        The `model` and, if it is trained, its `state`; the `data`, sorted by subject and time; the
        index in them of each of the frame's `rows`; and the `schema`. The columns of `data` are
        `schema.covariates` and `schema.modelled`, whose `to_model` and `from_model` convert units.

        Examples
        --------
        >>> vae, state, data, rows, schema = model.to_core(frame, train=True)
        >>> latents = hl.core.infer_latents(vae, state, data)
        >>> means = hl.core.predict(vae, state, latents)[rows]
        >>> schema["lab_1"].from_model(means[:, 1]).shape == (len(frame),)
        True
        """
        table = self._read_table(frame)
        if self._fitted is None:
            schema, panel = self._prepare_data(table)
        else:
            schema = self.schema
            panel = read_panel(schema, table)
        if self._fitted is not None and self._unwrap_ensemble().model.has_encoder:
            _, model, state = self._unwrap_ensemble()
            return Arrays(model, state, panel.data, panel.sorted_indices, schema)

        vae = self._build_vae(schema, panel.data)
        if not train:
            return Arrays(vae, None, panel.data, panel.sorted_indices, schema)
        config = replace(self._training_config, vae_only=True)
        data = mask_redundant_cells(schema, panel.data)
        state = config.fit(jax.random.key(self.seed), vae, data, progress=self.progress).state
        return Arrays(vae, state, panel.data, panel.sorted_indices, schema)

    @property
    def _training_config(self) -> core.Recipe:
        return replace(
            core.RECIPE,
            learning_rate=self.learning_rate,
            max_epochs=self.max_epochs,
            batch_subjects=self.batch_size,
            vae_only=self._components.needs_vae,
        )

    @property
    def _components(self) -> Custom:
        return self.custom or Custom()

    def _to_long_table(self, frame: Frame) -> Table:
        table = wrap_frame(frame)
        if not self.wide or self.time in table.column_names:
            return table
        if self.subject is None:
            raise ValueError("A wide table needs a column of ids. Name it as the subject.")
        declared_names = [
            *parse_id_columns(self.subject),
            *kinds.parse_declarations(self.covariates),
            *kinds.parse_declarations(self.outcomes),
        ]
        measures = wide.find_repeated_columns(
            table.column_names, declared_names, infer_stems=self.outcomes is None
        )
        return wide.reshape_to_long(table, self.time, measures)

    def _build_prediction(self, *tables: Table, **options: Any) -> Prediction:
        """Impute the covariates that had no missing values at `fit`, too."""
        prediction = super()._build_prediction(*tables, **options)
        names = prediction._task.find_unmodeled_covariates()
        if not names or not self._unwrap_ensemble().model.supports_covariate_imputation:
            return prediction
        fitted = self.fitted
        cached_source, cached_names, extended = self._auxiliary_cache
        if cached_source is not fitted or cached_names != names:
            key = jax.random.fold_in(jax.random.key(self.seed), 2)
            max_steps = self._training_config.max_steps
            schema, state = fit_simulated_auxiliary(
                key, fitted.schema, fitted.model, fitted.state, names, max_steps
            )
            extended = Fitted(schema, fitted.model, state)
            self._auxiliary_cache = fitted, names, extended
        return Prediction(*extended, *tables, **options)

    def _build_vae(self, schema: Schema, data: core.Dataset) -> core.Model:
        return design.build_model(
            schema, self.inference, self._components, design.estimate_time_scale(data)
        )

    def _unwrap_ensemble(self) -> Fitted:
        """Return the fitted `AdditiveModel`, without the ensemble of format version 1."""
        schema, model, state = self.fitted
        return Fitted(schema, *model.unwrap_ensemble(state))

    def _prepare_data(self, table: Table) -> tuple[Schema, Panel]:
        if self.inference not in design.INFERENCE_METHODS:
            choices = ", ".join(map(repr, design.INFERENCE_METHODS))
            raise ValueError(f"inference must be one of {choices}, not {self.inference!r}.")
        self._require_positive("batch_size", "learning_rate", "max_epochs")
        if self.inference == "exact":
            core.Exact.check_size(len(table))

        names = [name for name in table.column_names if name != self.time]
        declared_rules = parse.parse_rules(self.rules, [self.time, *names])
        schema = infer_schema(
            table,
            self.subject,
            self.time,
            self.covariates,
            self.outcomes,
            self.formula,
            kernels=list(self._components.kernels),
            unread=parse.list_terminal_columns(declared_rules),
        )
        schema = detect_replicates(schema, table)
        for outcome in schema.modelled:
            if (
                table.wide_source and outcome.name in table.wide_source.table.column_names
            ):  # it has no time suffix
                rule_text = f"constant({parse.quote_name(outcome.name)})"
                declared_rules += parse.parse_rules(rule_text, names)
        schema = replace(schema, schedule=schedule.detect_schedule(schema, table))
        schema = auxiliary.with_imputed_covariates(
            schema, table, kinds.parse_declarations(self.covariates)
        )
        schema = schedule.with_terminal_event(schema, table, declared_rules)
        schema = resolve_rules(schema, table, declared_rules)
        schema = custom.assign_custom_heads(schema, self._components)

        is_copula = self.inference == "structured" and not self._components.needs_vae
        data = read_panel(schema, table, allow_censoring=is_copula).data
        schema = longitudinal.fit_outcome_transforms(
            schema, data, kinds.parse_declarations(self.outcomes)
        )
        panel = read_panel(schema, table)
        schema = auxiliary.with_sampled_covariates(schema, panel, is_copula=is_copula)
        if self.formula is None and self.inference == "structured":
            schema = longitudinal.add_time_terms(schema, panel.data)
        reference = fit_covariate_distribution(
            schema.covariates, panel.data.covariates, panel.data.subject
        )
        return replace(schema, covariate_distribution=reference, is_copula=is_copula), panel

    def _train_model(
        self, schema: Schema, panel: Panel, checkpoints: CheckpointDirectory = None
    ) -> TrainingResult:
        config = self._training_config
        key = jax.random.key(self.seed)
        vae = self._build_vae(schema, panel.data)

        def fit_auxiliary(**options: Any) -> core.TrainState | None:
            if not schema.sampled_covariates:
                return None
            auxiliary_key = jax.random.fold_in(key, 1)
            return auxiliary.fit(
                auxiliary_key, schema, vae.prior, panel, most_steps=config.max_steps, **options
            )

        with run_in_thread(fit_auxiliary) as auxiliary_future:
            model, state, stages = config.fit(
                key,
                vae,
                mask_redundant_cells(schema, panel.data),
                scales=schema.box_cox_transforms,
                progress=self.progress,
                checkpoints=checkpoints,
            )
            last_name, last_stage = list(stages.items())[-1]
            try:
                auxiliary_state = None if last_stage.interrupted else auxiliary_future.result()
            except KeyboardInterrupt:
                auxiliary_state = None
                stages[last_name] = last_stage._replace(interrupted=True)
        if auxiliary_state is None:  # only the rules can then impute covariates
            covariates = [
                replace(column, likelihood="rule") for column in schema.imputed_covariates
            ]
            return Fitted(replace(schema, imputed_covariates=covariates), model, state), stages
        return Fitted(schema, model, auxiliary.attach_state(state, auxiliary_state)), stages

    def _to_json(self, model: Any) -> tuple[Json, Json]:
        custom_json = None
        component_names = custom.list_component_names(self._components)
        if component_names:
            _, base_model, state = self._unwrap_ensemble()
            fingerprint = custom.compute_fingerprint(base_model, state)
            custom_json = {"parts": component_names, "behaviour": fingerprint}
        rules = self.rules if isinstance(self.rules, str | None) else list(self.rules)
        settings = {"outcomes": kinds.to_json(self.outcomes), "custom": custom_json, "rules": rules}
        return settings, model.to_json()

    @staticmethod
    def _from_json(schema: Schema, settings: Json, description: Json) -> tuple[Json, Any]:
        components = settings.get("custom") or Custom()
        vae = design.build_model(schema, description["inference"], components)
        model: core.Predictor = vae
        if description["joint"]:
            model_class = core.Corrected if description["refined"] else core.Joint
            model = model_class(vae.likelihood, vae.prior, schema.box_cox_transforms)
        elif description["refined"]:
            model = core.Refined(vae)
        return {"outcomes": kinds.from_json(settings["outcomes"])}, model
