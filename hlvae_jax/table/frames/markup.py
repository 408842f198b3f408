"""Format rows of strings as a plain-text or an HTML table. No cell is interpreted as markup."""

from collections.abc import Sequence
from html import escape


def format_text_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as lines of left-aligned columns."""
    column_widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        padded_cells = map(str.ljust, row, column_widths, strict=True)
        lines.append("  ".join(padded_cells).rstrip())
    return "\n".join(lines)


def format_html_table(rows: Sequence[Sequence[str]], caption: str = "") -> str:
    """Return `rows` as an HTML table whose header is the first row."""
    header = _format_html_row(rows[0], "th")
    body = "".join(_format_html_row(row, "td") for row in rows[1:])
    # Without these classes, MathJax in a notebook typesets the text between two dollar signs.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore">'
        f'<caption style="white-space:pre-line">{escape(caption)}</caption>'
        f"<thead>{header}</thead><tbody>{body}</tbody></table>"
    )


def _format_html_row(row: Sequence[str], tag: str) -> str:
    cells = (f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in row)
    return f"<tr>{''.join(cells)}</tr>"
