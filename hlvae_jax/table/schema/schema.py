"""The description of a table, which `fit` infers and later calls apply to new frames."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from hlvae_jax.core.marginals.box_cox import BoxCox
from hlvae_jax.table.frames import markup
from hlvae_jax.table.frames.column import Label, format_list
from hlvae_jax.table.frames.errors import Remedy
from hlvae_jax.table.rules.enforce import RULE_CLASSES
from hlvae_jax.table.rules.kinds.base import Domain, Rule
from hlvae_jax.table.rules.parse import Terminal
from hlvae_jax.table.schema import formula
from hlvae_jax.table.schema.covariate import Covariate
from hlvae_jax.table.schema.covariate_distribution import CovariateDistribution
from hlvae_jax.table.schema.formula import Terms
from hlvae_jax.table.schema.input_encoder import InputEncoder
from hlvae_jax.table.schema.outcome import Outcome

# For each type of passthrough column, the reason that it is not modeled, and the remedy.
PASSTHROUGH = {
    "tick box": (
        "one value, so a blank cell may mean no; blanks stay blank",
        Remedy.REPLACE_BLANKS,
    ),
    "free text": ("may identify people; neither modelled nor saved", Remedy.DECLARE_MEASUREMENT),
    "record number": ("identifies people; neither modelled nor saved", Remedy.DECLARE_MEASUREMENT),
}


@dataclass(frozen=True, repr=False)
class Schema(Mapping[Any, Outcome]):
    """A mapping from each outcome's name to its `Outcome`. Print it for a summary.

    Attributes
    ----------
    subject, within
        The id column, and the columns that qualify it, such as a site.
    formula, kernels
        The additive prior of `HLVAE`, and the names of the custom kernel functions in it.
    covariates
        The columns that the model conditions on. The first is time.
    input_encoder
        The encoder of the covariates, for `ICDKGP`.
    covariate_distribution
        The distribution of the training covariates, for `HLVAE`.
    schedule
        The encoded times of the scheduled visits.
    rules, domains, terminal
        The declared and inferred rules, the domains of their columns, and the terminal event.
    imputed_covariates
        The covariates whose missing values are imputed, described as outcomes.
    passthrough
        The name and type of each column that would be an outcome, but is returned unchanged.
    has_replicates
        Whether identical rows of one subject and time may be real replicates.
    is_copula
        Whether the model is the copula model, as opposed to the VAE or ICDKGP.
    """

    subject: Any
    formula: str | None
    covariates: list[Covariate]
    outcomes: list[Outcome]
    input_encoder: InputEncoder | None = None
    covariate_distribution: CovariateDistribution | None = None
    within: list[Any] = field(default_factory=list)
    kernels: list[str] = field(default_factory=list)
    schedule: list[float] | None = None
    rules: list[Rule] = field(default_factory=list)
    domains: list[tuple[Any, Domain]] = field(default_factory=list)
    imputed_covariates: list[Outcome] = field(default_factory=list)
    terminal: Terminal | None = None
    passthrough: list[tuple[Any, str]] = field(default_factory=list)
    has_replicates: bool = False
    is_copula: bool = False

    def __getitem__(self, name: Any) -> Outcome:
        return {outcome.name: outcome for outcome in self.outcomes}[name]

    def __iter__(self) -> Iterator[Any]:
        return (outcome.name for outcome in self.outcomes)

    def __len__(self) -> int:
        return len(self.outcomes)

    def __repr__(self) -> str:
        return f"{markup.format_text_table(self._format_rows())}\n{self._format_footer()}"

    def _repr_html_(self) -> str:
        return markup.format_html_table(self._format_rows(), self._format_footer())

    def _format_rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = [("column", "kind", "likelihood", "why")]
        for outcome in self.outcomes:
            likelihood = outcome.copula_likelihood if self.is_copula else outcome.likelihood
            rows.append((str(outcome.name), outcome.kind, likelihood, _describe_outcome(outcome)))
        for name, content_type in self.passthrough:
            reason, _ = PASSTHROUGH[content_type]
            rows.append((str(name), content_type, "none", reason))
        return rows

    def _format_footer(self) -> str:
        lines = [*self.notes, f"model: {self.model_type}"]
        if self.formula:
            lines.append(f"prior: {self.formula}")
        else:
            names = [covariate.name for covariate in self.covariates]
            lines.append(f"inputs: {format_list(names, 20)}")
        return "\n".join(lines)

    @property
    def model_type(self) -> str:
        """The name of the statistical model, as the schema, `evaluate` and the report print it."""
        if self.is_copula:
            return "Gaussian-copula mixed model"
        return "variational autoencoder (HL-VAE)" if self.input_encoder is None else "ICDKGP"

    @property
    def notes(self) -> list[str]:
        """A line for each rule with its evidence, and a line that lists the sampled covariates."""
        rules = [rule for rule in (*self.rules, self.terminal) if rule and rule.text]
        lines = [f"rule: {rule.text}  ({rule.reason})" for rule in rules]
        if self.sampled_covariates:
            lines.append(
                "drawn too: "
                f"{format_list([covariate.name for covariate in self.sampled_covariates], 20)}"
            )
        return lines

    @property
    def sampled_covariates(self) -> list[Outcome]:
        """The covariates that the auxiliary model imputes."""
        return [covariate for covariate in self.imputed_covariates if covariate.is_modeled]

    @property
    def time(self) -> Covariate:
        """The time covariate."""
        return self.covariates[0]

    @property
    def id_columns(self) -> list[Any]:
        """The columns that together identify a subject."""
        return [] if self.subject is None else [*self.within, self.subject]

    @property
    def modelled(self) -> list[Outcome]:
        """The outcomes that have a likelihood, in the order of the model's columns."""
        return [outcome for outcome in self.outcomes if outcome.is_modeled]

    @property
    def box_cox_transforms(self) -> tuple[BoxCox, ...]:
        """The Box-Cox transforms on which the copula model learns its marginal transforms."""
        return tuple(outcome.box_cox for outcome in self.modelled)

    @property
    def terms(self) -> Terms:
        """The additive terms of the prior."""
        if not self.formula:
            return []
        names = [self.subject, *(covariate.name for covariate in self.covariates)]
        return formula.parse_formula(self.formula, names, self.kernels)

    def get_modeled_outcome(self, name: Any, *, include_derived: bool = False) -> Outcome:
        """Return the modeled outcome `name`, and raise `ValueError` if there is none.

        With `include_derived`, an outcome that a rule computes from other columns is accepted too.
        """
        candidates = {
            outcome.name: outcome
            for outcome in self.outcomes
            if outcome.is_modeled or (include_derived and outcome.likelihood == "rule")
        }
        if name in candidates:
            return candidates[name]
        if name in self and self[name].likelihood == "rule":
            rule = next(
                rule for rule in self.rules if name in rule.columns and len(rule.columns) > 1
            )
            raise ValueError(
                f"{name!r} is not modelled, as it follows from {rule.text}. Name another."
            )
        raise ValueError(
            f"{name!r} is not among the outcomes that vary: {format_list(list(candidates), 20)}."
        )

    def with_missing_codes(self, codes: Sequence[Label]) -> Schema:
        """Return the schema with `codes` as further missing-value codes of all columns but time."""

        def add_codes(columns: list[Any]) -> list[Any]:
            return [replace(column, missing=[*column.missing, *codes]) for column in columns]

        return replace(
            self,
            covariates=[self.time, *add_codes(self.covariates[1:])],
            outcomes=add_codes(self.outcomes),
            imputed_covariates=add_codes(self.imputed_covariates),
        )

    def to_json(self) -> dict[str, Any]:
        """Serialize the schema as JSON values, which `from_json` reads."""
        rules = [[type(rule).__name__, asdict(rule)] for rule in self.rules]
        return asdict(self) | {"rules": rules}

    @classmethod
    def from_json(cls, serialized: dict[str, Any]) -> Schema:
        """Return the schema that `to_json` serialized."""
        nested_fields: dict[str, Any] = {
            "covariates": [Covariate(**fields) for fields in serialized["covariates"]],
            "outcomes": [Outcome(**fields) for fields in serialized["outcomes"]],
            "input_encoder": serialized["input_encoder"]
            and InputEncoder(**serialized["input_encoder"]),
            "covariate_distribution": serialized["covariate_distribution"]
            and CovariateDistribution(**serialized["covariate_distribution"]),
            "rules": [
                RULE_CLASSES[class_name](**fields) for class_name, fields in serialized["rules"]
            ],
            "domains": [(name, Domain(*fields)) for name, fields in serialized["domains"]],
            "imputed_covariates": [
                Outcome(**fields) for fields in serialized["imputed_covariates"]
            ],
            "passthrough": list(map(tuple, serialized["passthrough"])),
            "terminal": serialized["terminal"] and Terminal(**serialized["terminal"]),
        }
        return cls(**serialized | nested_fields)


def _describe_outcome(outcome: Outcome) -> str:
    """Return the reason for the outcome's kind, followed by its levels or its bounds and scale."""
    if outcome.levels is not None:
        return f"{outcome.reason}; levels {format_list(outcome.levels, 5)}"
    parts = [outcome.reason]
    if outcome.high is not None:
        parts.append(f"from {outcome.low:g} to {outcome.high:g}")
    power = outcome.link[0] if outcome.link else outcome.power
    if power == 0:
        parts.append("log scale")
    elif power != 1:
        parts.append(f"power {power:g}")
    return "; ".join(parts)
