"""Errors and warnings about input, with separate fields so that the command can reformat them."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any


class Remedy(StrEnum):
    """Templates for remedies that name a Python argument or call.

    `cli/error_hints.py` has the equivalent of each one for the command line.
    """

    EXCLUDE_COLUMN = "Leave it out."
    CONVERT = "Convert it to a number or a label, or leave it out of the outcomes."
    DECLARE_KIND = "Declare its kind, such as 'real' or 'categorical'."
    LIST_LEVELS = "Leave it out, or list at most {max_levels} levels in hl.Categorical(levels=...)."
    DISTINGUISH_LEVELS = "To keep them apart, use hl.Categorical(levels=...)."
    ORDER_LEVELS = "Give the order, lowest first: hl.Ordinal(levels=[...])."
    CODE_OR_VALUE = (
        "If it is a code for a missing value, replace it with NaN or declare it, as in "
        "hl.Real(missing=[{code:g}]). If it is real, declare it with valid=[{code:g}]."
    )
    RECODE = (
        "Recode it as a number, list it as a missing code, as in hl.Real(missing=[{value!r}]), "
        "or declare the column categorical."
    )
    WIDEN_BOUNDS = (
        "Correct it, list it in missing=[...], or declare other bounds or the kind 'real'."
    )
    OUTLIERS = (
        "model.outliers(frame) lists them. Correct them, or if one is real, declare it with "
        "valid=[{value!r}]."
    )
    FUTURE = "Pass future=, a frame of subject, time and covariates that includes it."
    ADD_VISITS = "Unless they could not have taken place, first call model.add_visits(frame)."
    DECLARE_SKIP_RULE = (
        "If it does not apply there, pass rules=[{rule!r}], or give its value as in {fixed!r}. If "
        "it was only not measured, pass rules=[{free!r}] to impute it."
    )
    DECLARE_MEASUREMENT = (
        "If it is a measurement, declare its kind, such as 'real' or 'categorical'."
    )
    REPLACE_BLANKS = "If a blank cell means no, write that in it. Otherwise leave the column out."
    DISTANT_TIME = (
        "Correct it, or drop those rows. If it is real, fit with "
        "covariates={{{column!r}: hl.Real(valid=[{value!r}]), ...}}."
    )
    DATES = (
        "Write dates as 2024-01-31, or convert them with pandas.to_datetime and a format. Write "
        "labels as in 'Week 2', or make them an ordered Categorical."
    )
    MONTHS = "Convert it to dates, or count the months."
    SUBJECT = (
        "Pass subject=[{site!r}, {column!r}]; or if each id is one subject, subject=[{column!r}]."
    )


class InputIssue(Exception):
    """The base class of `InputError` and `InputWarning`: a `problem` and its `remedy`.

    `fields` become attributes, and are substituted into `remedy` if that is a `Remedy`.
    """

    column: Any = None
    row: Any = None
    value: Any = None

    def __init__(self, problem: str, remedy: str, **fields: Any) -> None:
        super().__init__(problem, remedy)
        vars(self).update(fields, problem=problem, remedy=remedy)

    def __str__(self) -> str:
        return self.format_message({})

    def format_message(self, templates: Mapping[Remedy, str]) -> str:
        """Return the message. `templates` overrides the default text of a `Remedy`."""
        problem, remedy = self.args
        if isinstance(remedy, Remedy):
            template = templates.get(remedy, remedy)
            remedy = template.format_map(vars(self))
        return f"{problem} {remedy}"


class InputError(InputIssue, ValueError):
    """The `ValueError` for a cell, or an entire column, that is not valid input.

    Attributes
    ----------
    column, row, value
        The column's name, the row's index label and the invalid value. Each is None if it does
        not apply.
    problem, remedy
        The two parts of the message.

    Examples
    --------
    >>> try:
    ...     model.impute(frame.assign(lab_1="high"))
    ... except hl.InputError as error:
    ...     print(error.column, error.row, error.value)
    lab_1 0 high
    """


class InputWarning(InputIssue, UserWarning):
    """The warning for a cell or a column that is interpreted in a possibly unexpected way."""
