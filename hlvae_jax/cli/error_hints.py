"""Format the library's errors and warnings with remedies that name command-line options."""

from typing import Any

from hlvae_jax.table.frames.errors import InputIssue, Remedy

_REMEDY_TEMPLATES = {
    Remedy.EXCLUDE_COLUMN: "Leave it out (--ignore).",
    Remedy.CONVERT: "Convert it to a number or a label, or leave it out (--ignore).",
    Remedy.DECLARE_KIND: "Pass {column}:real or {column}:categorical.",
    Remedy.LIST_LEVELS: "Leave it out (--ignore), or list its levels: '{column}:categorical:a|b'.",
    Remedy.DISTINGUISH_LEVELS: "To keep them apart, list them: '{column}:categorical:a|b'.",
    Remedy.ORDER_LEVELS: "Give the order, lowest first: '{column}:ordinal:low<middle<high'.",
    Remedy.CODE_OR_VALUE: "If it is a code for a missing value, pass --missing={code:g}; if it is "
    "real, --valid={code:g}.",
    Remedy.RECODE: "Recode it as a number, or pass --missing={value!r} or {column}:categorical.",
    Remedy.WIDEN_BOUNDS: "Correct it, list it in --missing, or declare other bounds or "
    "{column}:real.",
    Remedy.OUTLIERS: "Correct them, or if one is real, pass --valid={value!r}.",
    Remedy.FUTURE: "Pass --future, a file of subject, time and covariates that includes it.",
    Remedy.DATES: "Pass --date-format, or write times as 2024-01-31 or 'Week 2'.",
    Remedy.ADD_VISITS: "Unless they could not have taken place, pass --add-visits.",
    Remedy.DECLARE_SKIP_RULE: "If it does not apply there, pass --rule {rule!r}, or give its value "
    "as in {fixed!r}. If it was only not measured, pass --rule {free!r} to impute it.",
    Remedy.DECLARE_MEASUREMENT: "If it is a measurement, pass {column}:real or "
    "{column}:categorical.",
    Remedy.REPLACE_BLANKS: "If a blank cell means no, write that in it. Otherwise leave the column "
    "out (--ignore).",
    Remedy.DISTANT_TIME: "Correct it, or drop those rows. If it is real, pass --valid={value!r}.",
    Remedy.MONTHS: "Pass --date-format %Y.%m if they are months, or count the months.",
    Remedy.SUBJECT: "Pass --subject {site},{column}; or if each id is one subject, "
    "--subject {column}, (with the comma).",
}


def format_message(message: Any) -> str:
    """Return `message`, which is an exception, a warning or a string, as one line."""
    # The command imports this module before it handles signals, and JAX is slow to import.
    from hlvae_jax.core.copula.convergence import ConvergenceIssue

    if isinstance(message, InputIssue):
        text = message.format_message(_REMEDY_TEMPLATES)
    elif isinstance(message, ConvergenceIssue):
        text = message.format_message(message.limit_name and "--epochs")
    elif isinstance(message, OSError) and message.filename and message.strerror:
        text = f"{message.filename}: {message.strerror}."
    else:
        text = str(message)
    return text.replace("\n", " ")
