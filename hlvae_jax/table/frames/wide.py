"""Reshape a wide table, which has one row per subject, to a long one with one row per visit.

The name of a repeated column, such as "score_12", is a stem ("score") and a time suffix ("12").
The columns of one stem become one column of the long table.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hlvae_jax.table.frames import visit_labels
from hlvae_jax.table.frames.adapters import Table
from hlvae_jax.table.frames.column import format_list, normalize_label
from hlvae_jax.table.frames.numerals import parse_number


class RepeatedName(NamedTuple):
    """The two parts of the name of a repeated column."""

    stem: Any
    time_suffix: str


class LongPosition(NamedTuple):
    """The column and the visit of the long table that hold a repeated column's values."""

    stem: Any
    time_index: int


RepeatedColumns = dict[Any, RepeatedName]  # by column name


@dataclass(frozen=True, eq=False)
class WideSource:
    """The wide `table` that a long table was reshaped from.

    Row i of `table` at time index t is row i × `time_count` + t of the long table.
    """

    table: Table
    time_count: int
    positions: dict[Any, LongPosition]  # by the name of each repeated column

    def iterate_wide_columns(
        self, name: Any, rows: np.ndarray
    ) -> Iterator[tuple[Any, int, np.ndarray]]:
        """Yield each wide column of the long column `name`, its time index, and a mask of `rows`.

        The mask selects the row indices of the long table that have that time index. A column that
        is not repeated has the time index 0.
        """
        time_indices = {
            wide_name: position.time_index
            for wide_name, position in self.positions.items()
            if position.stem == name
        }
        for wide_name, time_index in (time_indices or {name: 0}).items():
            yield wide_name, time_index, rows % self.time_count == time_index


def find_repeated_columns(
    names: Sequence[Any], declared_names: Collection[Any], *, infer_stems: bool
) -> RepeatedColumns:
    """Return the repeated columns among `names` whose stems are in `declared_names`.

    If `infer_stems` is true, also return those of any other stem that has several columns.
    """
    declared_stems = {normalize_label(name): name for name in declared_names if name not in names}
    declared_columns = RepeatedColumns()
    inferred_columns = RepeatedColumns()
    inferred_stems: dict[str, str] = {}  # the first form of each normalized stem
    for name in names:
        if name in declared_names:
            continue
        candidates = list(_split_name(str(name)))
        matches = [
            RepeatedName(declared_stems[normalize_label(stem)], time_suffix)
            for stem, time_suffix in candidates
            if normalize_label(stem) in declared_stems
        ]
        if matches:
            declared_columns[name] = matches[0]
        elif candidates and infer_stems:
            stem, time_suffix = candidates[0]
            stem = inferred_stems.setdefault(normalize_label(stem), stem)
            inferred_columns[name] = RepeatedName(stem, time_suffix)

    column_counts = Counter(parts.stem for parts in inferred_columns.values())
    inferred_columns = {
        name: parts for name, parts in inferred_columns.items() if column_counts[parts.stem] > 1
    }
    repeated_columns = declared_columns | inferred_columns
    _check_suffixes_are_times(inferred_columns, repeated_columns)
    return repeated_columns


def reshape_to_long(table: Table, time: Any, repeated_columns: RepeatedColumns) -> Table:
    """Return `table` with one row per subject and time, and with a new time column called `time`.

    The `wide_source` of the result maps its cells back to those of `table`.
    """
    if not repeated_columns:
        raise ValueError(
            f"The table has no column {time!r}, and none like score_1 and score_2 among "
            f"{format_list(table.column_names)}. End each repeated measure's name with its time."
        )
    suffixes = list(dict.fromkeys(parts.time_suffix for parts in repeated_columns.values()))
    time_values, time_index_by_suffix = _parse_time_suffixes(suffixes)
    time_count = len(time_values)
    positions = {
        name: LongPosition(stem, time_index_by_suffix[time_suffix])
        for name, (stem, time_suffix) in repeated_columns.items()
    }
    _check_unique_positions(table.column_names, positions, time_count)

    row_indices, time_indices = np.divmod(np.arange(len(table) * time_count), time_count)
    columns = {
        name: table.take_rows(name, row_indices)
        for name in table.column_names
        if name not in positions
    }
    columns[time] = _take_from_series(table, table.build_series(time_values), time_indices)
    for stem in dict.fromkeys(position.stem for position in positions.values()):
        names = [name for name, position in positions.items() if position.stem == stem]
        # An empty column has an arbitrary dtype, which must not affect that of the result.
        names = [name for name in names if len(table.read_column(name).row_indices)] or names
        concatenated = table.concatenate_series([table.frame[name] for name in names])

        # The offset in `concatenated` of each time's column, or -1 if the stem has none.
        offsets = np.full(time_count, -1)
        offsets[[positions[name].time_index for name in names]] = np.arange(len(names)) * len(table)
        row_offsets = offsets[time_indices]
        source_indices = np.where(row_offsets < 0, -1, row_offsets + row_indices)
        columns[stem] = _take_from_series(table, concatenated, source_indices)

    long_table = table.build_table(columns)
    long_table.wide_source = WideSource(table, time_count, positions)
    return long_table


def _take_from_series(table: Table, series: Any, indices: np.ndarray) -> Any:
    return table.build_table({"values": series}).take_rows("values", indices)


def _parse_time_suffixes(suffixes: list[str]) -> tuple[np.ndarray | list[str], dict[str, int]]:
    """Return the distinct times in increasing order, and the time index of each of `suffixes`.

    The times are numbers if each suffix is a number or equals the baseline, and otherwise labels.
    """
    numbers = list(map(parse_number, suffixes))
    is_numeric = all(
        number is not None or visit_labels.parse_time(suffix, 1) == 0
        for suffix, number in zip(suffixes, numbers, strict=True)
    )
    unit = visit_labels.find_shortest_unit(suffixes)
    times = [
        number if is_numeric and number is not None else visit_labels.parse_time(suffix, unit)
        for suffix, number in zip(suffixes, numbers, strict=True)
    ]
    if None in times:
        raise ValueError(
            f"The columns end in {format_list(suffixes)}. Write all the times in one format."
        )
    distinct_times, first_indices, time_indices = np.unique(
        np.array(times, float), return_index=True, return_inverse=True
    )
    time_index_by_suffix = dict(zip(suffixes, time_indices.tolist(), strict=True))
    if not is_numeric:
        return [suffixes[index] for index in first_indices], time_index_by_suffix
    has_fractions = (distinct_times % 1).any()
    return distinct_times.astype(float if has_fractions else int), time_index_by_suffix


def _check_suffixes_are_times(
    inferred_columns: RepeatedColumns, all_columns: RepeatedColumns
) -> None:
    """Raise if no other stem has an inferred column's suffix, which may then number an item."""
    suffix_counts = Counter(normalize_label(parts.time_suffix) for parts in all_columns.values())
    unmatched_names = [
        name
        for name, parts in inferred_columns.items()
        if suffix_counts[normalize_label(parts.time_suffix)] == 1
    ]
    stem_count = len({parts.stem for parts in all_columns.values()})
    if unmatched_names and stem_count > 1:
        raise ValueError(
            f"No other measure has the suffix of {format_list(unmatched_names)}, so it may count "
            "items "
            "and not visits. List the outcomes: a measure by its stem, and an item by its full "
            "name."
        )


def _check_unique_positions(
    names: Sequence[Any], positions: dict[Any, LongPosition], time_count: int
) -> None:
    """Raise if two columns have the same stem and time, or a stem is also a column's name."""
    position_counts = Counter(positions.values())
    position_counts.update(
        LongPosition(name, time_index) for name in names for time_index in range(time_count)
    )
    position, count = position_counts.most_common(1)[0]
    if count > 1:
        conflicting_names = [
            name
            for name in names
            if name == position.stem
            or (name in positions and positions[name].stem == position.stem)
        ]
        raise ValueError(
            f"Two of the columns {format_list(conflicting_names, 20)} hold the same measure at the "
            "same time. Rename or drop one."
        )


def _split_name(name: str) -> Iterator[RepeatedName]:
    """Yield each split of `name` into a stem and a time suffix, the most likely one first."""
    separator_spans = [match.span() for match in re.finditer(r"(?<=.)[_ .]+", name)]
    trailing_digits = re.search(r"(?<=[^\d_ .])\d+$", name)
    if trailing_digits:  # "score12" has an empty separator
        separator_spans.append((trailing_digits.start(), trailing_digits.start()))
    for stem_end, suffix_start in separator_spans:
        suffix = name[suffix_start:]
        is_duration = visit_labels.parse_time(suffix, 1) is not None
        is_visit_number = visit_labels.parse_time(suffix, 0) is not None
        # In "vit_d_2", the "d" belongs to the stem and does not mean "day".
        starts_with_short_word = re.match(r"(?i)[a-z]{1,2}[_ .]", suffix)
        is_label = (is_duration or is_visit_number) and not starts_with_short_word
        if is_label or parse_number(suffix) is not None:
            yield RepeatedName(name[:stem_end], suffix)
