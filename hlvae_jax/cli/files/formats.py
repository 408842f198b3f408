"""Select a file format by the suffix of a path."""

from importlib.util import find_spec
from pathlib import Path

from hlvae_jax.table.frames.column import format_list

STATISTICAL_PACKAGES = "SPSS", "Stata", "SAS"
COMPRESSION_METHODS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip"}

_BINARY_FORMATS = {
    ".parquet": "Parquet",
    ".pq": "Parquet",
    ".xlsx": "Excel",
    ".sav": "SPSS",
    ".zsav": "SPSS",
    ".dta": "Stata",
    ".xpt": "SAS",
    ".sas7bdat": "SAS",
}
_TEXT_SUFFIXES = ".csv", ".tsv", ".txt", ".tab", ".psv", ".dat", ".out"
_UNSUPPORTED_INPUT_SUFFIXES = ".xls", ".xlsm", ".xlsb", ".ods", ".por", ".rds", ".rdata", ".json"
_REQUIRED_MODULES = {"Excel": "openpyxl"} | dict.fromkeys(STATISTICAL_PACKAGES, "pyreadstat")

TABLE_SUFFIXES = *_TEXT_SUFFIXES, *_BINARY_FORMATS


def get_input_format(path: Path) -> str:
    """Return the format in which to read `path`. An unknown suffix selects CSV."""
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_INPUT_SUFFIXES:
        raise ValueError(
            f"Cannot read {path}: {suffix} files are not supported. Export the table as one of "
            f"{format_list(['.csv', *_BINARY_FORMATS], 20)}."
        )
    file_format = _BINARY_FORMATS.get(suffix, "CSV")
    module = _REQUIRED_MODULES.get(file_format)
    if module and find_spec(module) is None:
        raise ImportError(f"{file_format} files need {module}: pip install 'hlvae-jax[files]'.")
    return file_format


def get_output_format(path: Path) -> str:
    """Return the format in which to write `path`. An unknown suffix is an error."""
    is_compressed = path.suffix.lower() in COMPRESSION_METHODS
    uncompressed_path = path.with_suffix("") if is_compressed else path
    suffix = uncompressed_path.suffix.lower()
    if suffix and suffix not in (_TEXT_SUFFIXES if is_compressed else TABLE_SUFFIXES):
        raise ValueError(
            f"Cannot write {path}: its suffix is not that of a supported table format. End -o in "
            f"one of {format_list(['.csv', '.tsv', '.csv.gz', *_BINARY_FORMATS], 20)}."
        )
    return get_input_format(path)
