"""The parser of declared rules, such as "bmi = weight / height**2". The text is never executed."""

import ast
import keyword
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hlvae_jax.table.frames.column import Label, format_list
from hlvae_jax.table.rules.kinds.equation import OPERATIONS, Expression

_KEYWORDS = "constant", "never_falls", "never_rises", "skipped", "free", "terminal"
_MAX_RULE_LENGTH = 10_000  # characters
_OPERATOR_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
# Matches a name in backticks (group 1), a string literal, or the power operator ^.
_TOKEN_PATTERN = re.compile(r"""`((?:[^`]|``)*)`|"[^"]*"|'[^']*'|\^""")
_SYNTAX_HELP = (
    "Write it like constant(x), never_falls(x), never_rises(x), y = a + b / 2, "
    'x = 0 if label == "no", skipped(x) if label == "no", terminal(status == "dead") or free(x). '
    "Put a column name that is not an identifier in `backticks`."
)


class Statement(NamedTuple):
    """A parsed rule: `keyword(column)` or `column = expression`, with an optional condition.

    Attributes
    ----------
    text
        The source text.
    keyword
        The name of the function, such as "constant", or "=" for an assignment.
    column
        The function's argument, or the left side. It is None in free() and terminal(a == b).
    expression
        The right side, or the whole argument of constant(x - 2 * time).
    condition_column, levels
        The condition `condition_column in levels`, which follows "if" or is terminal's argument.
    """

    text: str
    keyword: str
    column: Any = None
    expression: Expression = None
    condition_column: Any = None
    levels: list[Label] | None = None


@dataclass(frozen=True)
class Terminal:
    """The declaration of a terminal event, such as death.

    `column` marks the event with one of `levels`. If `levels` is None, it holds the event's time.
    """

    column: Any
    levels: list[Label] | None
    text: str
    reason: str = "declared"


def parse_rules(rules: Any, column_names: Sequence[Any]) -> list[Statement]:
    """Parse an estimator's `rules` argument, which is None, a string or a sequence of strings."""
    texts = [rules] if isinstance(rules, str) else list(rules or ())
    for text in texts:
        if not isinstance(text, str) or len(text) > _MAX_RULE_LENGTH:
            raise ValueError(f"A rule is one line of text, not {repr(text)[:80]}. {_SYNTAX_HELP}")
    return [_StatementParser(text.strip(), column_names).parse_text() for text in texts]


def list_terminal_columns(statements: Sequence[Statement]) -> list[Any]:
    """Return the names of the columns that mark a terminal event, which are not outcomes."""
    return [
        statement.condition_column if statement.levels else statement.column
        for statement in statements
        if statement.keyword == "terminal"
    ]


def quote_name(name: Any) -> str:
    """Return the column `name` in the syntax of rules: in backticks, unless it is an identifier."""
    text = str(name)
    if text.isidentifier() and text.isascii() and not keyword.iskeyword(text):
        return text
    return f"`{text.replace('`', '``')}`"


class _StatementParser:
    """Converts the text of one rule to Python syntax, and its syntax tree to a `Statement`.

    The private methods raise SyntaxError for unsupported syntax, and ValueError with a specific
    message. `parse_text` reports both as a ValueError that quotes the rule.
    """

    def __init__(self, text: str, column_names: Sequence[Any]) -> None:
        self._text = text
        self._column_names = column_names
        self._names_by_placeholder: dict[str, str] = {}

    def parse_text(self) -> Statement:
        code = _TOKEN_PATTERN.sub(self._replace_token, self._text)
        if re.search(r"\bif\b", _TOKEN_PATTERN.sub("", code)):
            code += " else None"  # completes a conditional expression
        try:
            (node,) = ast.parse(code).body
            return self._parse_statement(node)
        except (SyntaxError, RecursionError, MemoryError, OverflowError) as error:
            raise ValueError(f"Cannot read the rule {self._text!r}. {_SYNTAX_HELP}") from error
        except ValueError as error:
            raise ValueError(f"Cannot read the rule {self._text!r}. {error}") from error

    def _replace_token(self, token: re.Match) -> str:
        """Replace a name in backticks by a placeholder identifier, and ^ by **."""
        if token[1] is None:
            return "**" if token[0] == "^" else token[0]
        placeholder = f"__{len(self._names_by_placeholder)}"
        self._names_by_placeholder[placeholder] = token[1].replace("``", "`")
        return placeholder

    def _parse_statement(self, node: ast.stmt) -> Statement:
        value = getattr(node, "value", None)
        condition = (None, None)
        if isinstance(value, ast.IfExp):
            condition = self._parse_condition(value.test)
            value = value.body
        match node, value:
            case ast.Assign([target]), ast.expr():
                column = self._parse_column(target)
                expression = self._parse_expression(value)
                return Statement(self._text, "=", column, expression, *condition)
            case ast.Expr(), ast.Call(ast.Name("terminal"), [ast.Compare() as test], []):
                return Statement(self._text, "terminal", None, None, *self._parse_condition(test))
            case ast.Expr(), ast.Call(ast.Name("free"), [], []):
                return Statement(self._text, "free")
            case ast.Expr(), ast.Call(ast.Name("constant"), [ast.BinOp(left) as difference], []):
                column = self._parse_column(left)
                expression = self._parse_expression(difference)
                return Statement(self._text, "constant", column, expression, *condition)
            case ast.Expr(), ast.Call(ast.Name(name), [argument], []) if name in _KEYWORDS:
                return Statement(self._text, name, self._parse_column(argument), None, *condition)
        raise SyntaxError

    def _parse_condition(self, node: ast.expr) -> tuple[Any, Any]:
        """Return the column name and the levels of `x == level` or `x in (level, ...)`."""
        match node:
            case ast.Compare(left, [ast.Eq()], [right]):
                return self._parse_column(left), [self._parse_level(right)]
            case ast.Compare(left, [ast.In()], [ast.Tuple(items) | ast.List(items)]):
                return self._parse_column(left), [self._parse_level(item) for item in items]
        raise SyntaxError

    def _parse_level(self, node: ast.expr) -> Label:
        match node:
            case ast.Name(identifier):  # quotes are optional, because a shell removes them
                return self._names_by_placeholder.get(identifier, identifier)
            case ast.Constant(str() | int() | float() as value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
        raise SyntaxError

    def _parse_column(self, node: ast.expr) -> Any:
        """Return the one column that `node` names exactly, or else up to case and padding."""
        if not isinstance(node, ast.Name | ast.Attribute):
            raise SyntaxError
        identifier = ast.unparse(node)
        text = self._names_by_placeholder.get(identifier, identifier)
        for key_fn in (str, _normalize_name):
            matches = [name for name in self._column_names if key_fn(name) == key_fn(text)]
            if len(matches) == 1:
                return matches[0]
        column_list = format_list(self._column_names, 20)
        raise ValueError(f"It names {text!r}, but the columns are {column_list}.")

    def _parse_expression(self, node: ast.expr) -> Expression:
        match node:
            case ast.Constant(str() as label):
                return ["label", label]
            case ast.Constant(int() | float() as number):
                return float(number)
            case ast.UnaryOp(ast.USub(), operand):
                return ["*", -1.0, self._parse_expression(operand)]
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATOR_SYMBOLS:
                symbol = _OPERATOR_SYMBOLS[type(operator)]
                return [symbol, self._parse_expression(left), self._parse_expression(right)]
            case ast.Call(ast.Name(name), arguments, []):
                if name not in OPERATIONS or len(arguments) != OPERATIONS[name].nin:
                    function_names = ", ".join(filter(str.isalnum, OPERATIONS))
                    raise ValueError(
                        f"Its functions can be {function_names}. min and max take two arguments, "
                        "and the others take one."
                    )
                return [name, *map(self._parse_expression, arguments)]
        return ["column", self._parse_column(node)]


def _normalize_name(name: Any) -> str:
    return str(name).strip().casefold()
