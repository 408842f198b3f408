"""The kinds that a user can declare for a column. A name such as "count" has default options."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

from hlvae_jax.table.frames.column import to_label

MAX_SCORE = 10_000  # the maximum of high − low; above it, float32 probabilities lose all precision


@dataclass(frozen=True)
class Kind:
    """The base class of the kinds, with the options that all of them have.

    Parameters
    ----------
    missing
        Codes that stand for a missing value, such as -999 or "n/a".
    valid
        Values that look like such codes but are real.
    likelihood
        One of the kind's `likelihoods`. The copula model then fits that family as the column's
        marginal distribution, where it would otherwise learn the shape from the data.
    """

    _: KW_ONLY
    missing: Any = ()
    valid: Any = ()
    likelihood: str | None = None

    name: ClassVar[str]
    likelihoods: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        for option in ("missing", "valid"):
            codes = getattr(self, option)
            is_scalar = isinstance(codes, str) or not hasattr(codes, "__iter__")
            object.__setattr__(self, option, (codes,) if is_scalar else tuple(codes))
        if self.likelihood not in (None, *self.likelihoods):
            raise ValueError(
                f"A {self.name} column cannot have the likelihood {self.likelihood!r}. "
                f"Choose from {', '.join(self.likelihoods)}."
            )

    @property
    def bounds(self) -> tuple[float, float]:
        """The lower and the upper bound of the values."""
        return -math.inf, math.inf


@dataclass(frozen=True)
class Real(Kind):
    """Unbounded numeric values. The likelihood is "gaussian" or "student_t".

    Like every kind, it takes `missing`, `valid` and `likelihood`, which `Kind` describes.

    Examples
    --------
    >>> outcomes = {"change": hl.Real(missing=[-999])}
    """

    name = "real"
    likelihoods = ("gaussian", "student_t")


@dataclass(frozen=True)
class Positive(Kind):
    """Non-negative numeric values. Exact zeros are modeled as a point mass.

    Examples
    --------
    >>> outcomes = {"crp": hl.Positive(likelihood="lognormal")}
    """

    name = "positive"
    likelihoods: ClassVar[tuple[str, ...]] = ("gamma", "lognormal", "gaussian")

    @property
    def bounds(self) -> tuple[float, float]:
        return 0, math.inf


@dataclass(frozen=True)
class Count(Positive):
    """Non-negative integers.

    Examples
    --------
    >>> outcomes = {"falls": hl.Count(missing=[99])}
    """

    name = "count"
    likelihoods = ("negative_binomial", "hurdle_negative_binomial", "poisson", "gaussian")


@dataclass(frozen=True)
class Bounded(Kind):
    """Numeric values from `low` to `high`. Values equal to a bound are modeled as a point mass.

    Examples
    --------
    >>> outcomes = {"slider": hl.Bounded(0, 100)}
    """

    low: float = 0.0
    high: float = 1.0

    name = "bounded"
    likelihoods = ("beta",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not -math.inf < self.low < self.high < math.inf:
            raise ValueError(f"Bounds must be finite, with low < high, not {self.bounds}.")

    @property
    def bounds(self) -> tuple[float, float]:
        return self.low, self.high


@dataclass(frozen=True)
class Score(Bounded):
    """Integers from `low` to `high`, such as a test score. The point prediction is their mean.

    Examples
    --------
    >>> outcomes = {"mmse": hl.Score(0, 30)}
    """

    low: float = field()
    high: float = field()

    name = "score"
    likelihoods = ("beta_binomial",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low % 1 or self.high % 1 or self.high - self.low > MAX_SCORE:
            raise ValueError(
                f"A score's bounds must be integers, at most {MAX_SCORE:,} apart, not "
                f"{self.bounds}. Use hl.Bounded for other numbers."
            )


@dataclass(frozen=True)
class Categorical(Kind):
    """Unordered categorical values. Declared `levels` are used without merging or sorting.

    Examples
    --------
    >>> outcomes = {"genotype": hl.Categorical(["AA", "Aa", "aa"])}
    """

    levels: Sequence[Any] | None = None

    name = "categorical"
    likelihoods = ("categorical",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.levels is not None:
            levels = tuple(self.levels)
            if isinstance(self.levels, str | set) or not levels or len(set(levels)) < len(levels):
                raise ValueError(f"levels must be a list of distinct labels, not {self.levels!r}.")
            object.__setattr__(self, "levels", levels)


@dataclass(frozen=True)
class Ordinal(Categorical):
    """Categorical values that are ordered by `levels`, by an ordered dtype, or numerically.

    Examples
    --------
    >>> outcomes = {"pain": hl.Ordinal(["mild", "moderate", "severe"])}
    """

    name = "ordinal"
    likelihoods = ("ordinal",)


KINDS: dict[str, Any] = {
    kind.name: kind for kind in (Real, Positive, Count, Bounded, Score, Categorical, Ordinal)
}


def parse_declarations(columns: Any) -> dict[Any, Kind | None]:
    """Return `columns` as a dict from name to kind, in which None means that it is inferred.

    `columns` is None, one name, a list of names, or a dict of kinds or of their names.
    """
    if columns is None:
        return {}
    if not hasattr(columns, "items"):
        return dict.fromkeys([columns] if isinstance(columns, str) else columns)
    return {name: _parse_kind(name, declaration) for name, declaration in columns.items()}


def to_json(columns: Any) -> list | None:
    """Serialize an estimator's `covariates` or `outcomes` as [name, kind, options] triples."""
    if columns is None:
        return None
    return [
        [name, None, None] if kind is None else [name, kind.name, _serialize_options(kind)]
        for name, kind in parse_declarations(columns).items()
    ]


def from_json(serialized: list | None) -> dict[Any, Kind | None] | None:
    """Return the declarations that `to_json` serialized."""
    if serialized is None:
        return None
    return {
        name: None if kind_name is None else KINDS[kind_name](**options)
        for name, kind_name, options in serialized
    }


def _parse_kind(column_name: Any, declaration: Any) -> Kind | None:
    if declaration is None or isinstance(declaration, Kind):
        return declaration
    kind_name = declaration.strip().lower() if isinstance(declaration, str) else None
    if kind_name == Score.name:
        raise ValueError(f"The score {column_name!r} needs its bounds, as in hl.Score(0, 30).")
    if kind_name not in KINDS:
        raise ValueError(
            f"Column {column_name!r} is declared as {declaration!r}, which is not a kind. Use one "
            f"of {', '.join(KINDS)}, or an object such as hl.Bounded(0, 100)."
        )
    return KINDS[kind_name]()


def _serialize_options(kind: Kind) -> dict[str, Any]:
    return {
        option: list(map(to_label, value)) if isinstance(value, tuple) else value
        for option, value in vars(kind).items()
    }
