"""The base class of the estimators `HLVAE` and `ICDKGP`."""

import os
import reprlib
import warnings
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from html import escape
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from hlvae_jax import core, interrupts
from hlvae_jax.core.copula.diagnostics import Status
from hlvae_jax.core.predictive.prediction import AnyModel
from hlvae_jax.core.training import archive
from hlvae_jax.core.training.stages import CheckpointDirectory
from hlvae_jax.table.encoding import future as futures
from hlvae_jax.table.encoding import schedule
from hlvae_jax.table.encoding.outliers import warn_of_outliers
from hlvae_jax.table.encoding.panel import Panel, warn_of_repeats
from hlvae_jax.table.estimators import storage
from hlvae_jax.table.estimators.pipeline import PipelineStep
from hlvae_jax.table.frames.adapters import Frame, Table, wrap_frame
from hlvae_jax.table.frames.column import to_label
from hlvae_jax.table.results.convergence import Convergence
from hlvae_jax.table.results.prediction import Prediction
from hlvae_jax.table.schema import kinds
from hlvae_jax.table.schema.schema import Schema

_HOST_SUBTREES = "joint", "correction", "auxiliary"

Json = dict[str, Any]
Columns = Mapping[Any, str | kinds.Kind | None] | Sequence[Any] | None


class Fitted(NamedTuple):
    """The result of a fit, which is all that prediction needs."""

    schema: Schema
    model: AnyModel
    state: core.TrainState


TrainingResult = tuple[Fitted, dict[str, core.FitResult]]  # with each stage's losses


def _transfer_to_device(arrays: dict[str, Any]) -> dict[str, Any]:
    """Return `arrays` on the default device, except for the subtrees that the host reads."""
    return {
        name: subtree if name in _HOST_SUBTREES else jax.device_put(subtree)
        for name, subtree in arrays.items()
    }


@dataclass(eq=False, repr=False)
class Estimator(PipelineStep):
    """A model of a long table. Its arguments are dataclass fields, and are checked at `fit`."""

    subject: Any
    time: Any
    covariates: Columns = None

    _prediction_class: ClassVar[type[Prediction]] = Prediction

    history: dict[str, list[float]] = field(default_factory=dict, init=False, repr=False)
    _fitted: Fitted | None = field(default=None, init=False, repr=False)

    def __repr__(self) -> str:
        lines = [self._format_constructor_call()]
        if self._fitted is not None:
            lines += [str(self.schema), *self._convergence.describe_statuses()]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        call = f"<pre>{escape(self._format_constructor_call())}</pre>"
        if self._fitted is None:
            return f"{call}<p>Not fitted.</p>"
        statuses = [f"<p>{escape(text)}</p>" for text in self._convergence.describe_statuses()]
        return "".join([call, self.schema._repr_html_(), *statuses])

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted is not None

    @property
    def fitted(self) -> Fitted:
        """The schema, and the `core` model and state from which `predict` works."""
        if self._fitted is None:
            raise RuntimeError("The model is not fitted yet. Call model.fit(frame) first.")
        return self._fitted

    @property
    def schema(self) -> Schema:
        """The kind and the settings that were inferred for each column, with the reasons."""
        return self.fitted.schema

    @property
    def diagnostics(self) -> Frame:
        """The convergence diagnostics of the copula model's sampler, as a pandas frame.

        It has a row for each "column", "level" (of a categorical column) and "quantity" that is
        not constant, with its "mean", "std", "r_hat", "effective_sample_size", "monte_carlo_error"
        and whether it has "converged". A model without traces raises `AttributeError` with the
        reason, so `hasattr` tests for them.
        """
        try:
            return self._convergence.build_frame()
        except (RuntimeError, ValueError) as error:  # not fitted, or no traces
            raise AttributeError(str(error)) from error

    @property
    def _convergence(self) -> Convergence:
        return Convergence(*self.fitted)

    @interrupts.redeliver_interrupts()
    def fit(self, frame: Frame, y: Any = None, *, checkpoints: CheckpointDirectory = None) -> Self:
        """Infer each column's kind, and train. Ctrl-C stops early and keeps the best model so far.

        Parameters
        ----------
        frame
            A pandas or polars frame with one row per visit.
        y
            The target of a scikit-learn `Pipeline`. Only an `ICDKGP` without an `outcome` reads it.
        checkpoints
            A directory for checkpoints. If the process is killed, the same call resumes from
            them, with the same result.

        Returns
        -------
        The model itself.

        Examples
        --------
        >>> model.fit(frame).schema["lab_1"].kind
        'positive'
        """
        table = self._read_table(frame, y)
        schema, panel = self._prepare_data(table)
        warn_of_repeats(schema, panel)
        warn_of_outliers(schema, table, panel.outliers)
        self._fitted, stages = self._train_model(schema, panel, checkpoints)
        self.history = {}
        for name, stage in stages.items():
            self.history[name] = stage.training_loss
            if stage.validation_loss:
                self.history[f"{name} validation"] = stage.validation_loss
        if stage.interrupted:
            message = "Training was interrupted; keeping the best model so far."
            issues = self._convergence.find_issues([Status.INTERRUPTED])
            message = " ".join([message, *map(str, issues)])
            warnings.warn(message, interrupts.InterruptedFit, stacklevel=3)
        for issue in self._convergence.find_issues([Status.NOT_CONVERGED]):
            warnings.warn(issue, stacklevel=3)
        return self

    def impute(self, frame: Frame) -> Frame:
        """Impute the missing outcome cells with their point predictions.

        A single imputation ignores the uncertainty. For estimates and tests, pool the analyses of
        `predict(frame).sample(n)`.

        Parameters
        ----------
        frame
            Rows like those of `fit`. Its subjects may be new.

        Returns
        -------
        A copy with the same rows, index and dtypes. Each imputed value is valid for its column.

        Examples
        --------
        >>> int(model.impute(frame)["lab_1"].isna().sum())
        0
        """
        return self.predict(frame).filled

    def predict(self, frame: Frame) -> Prediction:
        """Return the predictive distribution of the missing outcome cells.

        Parameters
        ----------
        frame
            A subject is conditioned only on its observed cells in this frame, so it may be new.

        Returns
        -------
        A `Prediction`.

        Examples
        --------
        >>> len(model.predict(frame)) == len(frame)
        True
        """
        return self._build_prediction(self._read_table(frame))

    def forecast(
        self, frame: Frame, times: Any = None, *, future: Frame | None = None
    ) -> Prediction:
        """Return the predictive distribution of new rows. Pass either `times` or `future`.

        Parameters
        ----------
        frame
            The rows that have been observed so far.
        times
            Values of the time column, not horizons, at which to predict every subject.
        future
            A frame of subject, time and the covariates that vary in time. Its outcomes are ignored.

        Returns
        -------
        A `Prediction` of those rows. A cell that `frame` has observed at the same time and
        covariates is that observation.

        Examples
        --------
        >>> len(model.forecast(frame, times=[6, 7]))
        400
        """
        if (times is None) == (future is None):
            raise ValueError("Pass either times=[...] or future=frame.")
        schema = self.schema
        history = self._read_table(frame)
        rows = (
            futures.build_forecast_rows(schema, history, times)
            if future is None
            else wrap_frame(future)
        )
        rows, matching_rows = futures.complete_from_history(schema, history, rows)
        return self._build_prediction(history, rows, duplicate_rows=matching_rows)

    def add_visits(self, frame: Frame, times: Any = None) -> Frame:
        """Add a row of empty outcomes for each scheduled visit that a subject lacks.

        A trial's file often has no rows for visits after dropout. Without such rows those visits
        are not imputed, and the analysis is biased towards completers.

        Parameters
        ----------
        frame
            Rows like those of `fit`.
        times
            The schedule. By default, the times that the subjects shared at `fit`.

        Returns
        -------
        The old and the new rows, by subject and time, with a new index. A column that is constant
        within each subject, or at each time, is copied. Other new cells are missing.

        Examples
        --------
        >>> len(model.add_visits(frame, times=[6, 7])) - len(frame)
        400
        """
        return schedule.add_absent_visits(self.schema, self._to_long_table(frame), times)[0].frame

    def generate(self, frame: Frame, seed: int = 0) -> Frame:
        """Simulate new subjects from the fitted model.

        Parameters
        ----------
        frame
            Their visits: subject, time and covariates. Any outcomes in it are ignored.
        seed
            The random seed of the draw.

        Returns
        -------
        A copy of `frame` with one joint draw of every outcome.

        Examples
        --------
        >>> new = model.generate(frame[["id", "year", "entry_age", "group"]])
        >>> bool(new["lab_1"].gt(0).all())
        True
        """
        table = wrap_frame(frame)
        empty_columns = {
            name: table.build_series(np.full(len(table), np.nan)) for name in self.schema
        }
        return self.predict(table.assign_columns(empty_columns)).sample(1, seed)[0]

    def outliers(self, frame: Frame) -> Frame:
        """Return the observed cells that are probably recording errors, most extreme first.

        They are far from their subjects' other values, and implausible as a real change. Every
        result returns them unchanged.

        Parameters
        ----------
        frame
            Rows like those of `fit`.

        Returns
        -------
        One row for each cell: the subject, the time, its "row" (a position in `frame`), its
        "column", its "value", and the value that the model "expected" from all other cells.

        Examples
        --------
        >>> typo = frame.assign(scan_1=frame["scan_1"].mask(frame.index == 2, 788.0))
        >>> model.outliers(typo)["value"].tolist()
        [788.0]
        """
        prediction = self._prediction_class(
            *self.fitted, self._read_table(frame), mask_outliers=True
        )
        return prediction._build_outlier_table()

    def add_missing_codes(self, codes: Sequence[Any]) -> None:
        """Treat `codes` as missing in later calls, in every outcome and covariate except time.

        Parameters
        ----------
        codes
            Numbers or text, such as -999. They are saved with the model.

        Examples
        --------
        >>> model.add_missing_codes([-999])
        >>> model.schema["lab_1"].missing
        [-999]
        """
        schema = self.schema.with_missing_codes([to_label(code) for code in codes])
        self._fitted = self.fitted._replace(schema=schema)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, atomically. It holds no rows and no subject ids.

        Parameters
        ----------
        path
            The file, which `hl.load` reads.

        Examples
        --------
        >>> model.save("cohort.hlvae")
        """
        schema, model, state = self.fitted
        serialized_settings, description = self._to_json(model)
        settings = self.get_params() | {"covariates": kinds.to_json(self.covariates)}
        settings |= serialized_settings
        manifest: Json = {
            "estimator": type(self).__name__,
            "settings": settings,
            "model": description,
            "history": self.history,
            "schema": schema.to_json(),
        }
        arrays = {"params": state.params, "buffers": state.buffers}
        archive.write_archive(path, storage.FORMAT, manifest, arrays)

    @classmethod
    def _from_archive(cls, manifest: Json, arrays: Json, **unsaved_arguments: Any) -> Self:
        """Rebuild the estimator whose `save` wrote `manifest` and `arrays`.

        `unsaved_arguments` are the constructor's arguments that hold code, which a file cannot.
        """
        settings = manifest["settings"] | unsaved_arguments
        schema = Schema.from_json(manifest["schema"])
        settings["covariates"] = kinds.from_json(settings["covariates"])
        deserialized_settings, model = cls._from_json(schema, settings, manifest["model"])
        estimator = cls(**settings | deserialized_settings)
        params = _transfer_to_device(arrays["params"])
        buffers = _transfer_to_device(arrays["buffers"])
        estimator._fitted = Fitted(schema, model, core.TrainState(params, buffers, ()))
        estimator.history = manifest["history"]
        return estimator

    @abstractmethod
    def _prepare_data(self, table: Table) -> tuple[Schema, Panel]:
        """Check the settings, infer the schema of `table`, and encode it as arrays."""

    @abstractmethod
    def _train_model(
        self, schema: Schema, panel: Panel, checkpoints: CheckpointDirectory = None
    ) -> TrainingResult:
        """Fit a model to `panel`, without modifying the estimator."""

    @abstractmethod
    def _to_json(self, model: AnyModel) -> tuple[Json, Json]:
        """Serialize the subclass's non-JSON arguments, and a description of `model`."""

    @staticmethod
    @abstractmethod
    def _from_json(schema: Schema, settings: Json, description: Json) -> tuple[Json, AnyModel]:
        """Invert `_to_json`: return the deserialized arguments, and the model."""

    def _build_prediction(self, *tables: Table, **options: Any) -> Prediction:
        return self._prediction_class(*self.fitted, *tables, **options)

    def _read_table(self, frame: Frame, y: Any = None) -> Table:
        """Return the table to fit or predict. A subclass may add the target `y` to it."""
        return self._to_long_table(frame)

    def _to_long_table(self, frame: Frame) -> Table:
        """Return `frame` as a table with one row per visit."""
        return wrap_frame(frame)

    def _format_constructor_call(self) -> str:
        """Return the constructor call as text, without the arguments that have their defaults."""
        formatter = reprlib.Repr(maxstring=80, maxother=80)
        defaults = {argument.name: argument.default for argument in fields(self)}
        arguments = []
        for name, value in self.get_params().items():
            text = formatter.repr(value)
            if text != formatter.repr(defaults[name]):
                arguments.append(f"{name}={text}")
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _require_positive(self, *names: str) -> None:
        """Raise unless each of the arguments `names` is None or above 0."""
        for name in names:
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be above 0, not {value!r}.")
