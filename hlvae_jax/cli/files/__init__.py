"""Table files. A `RawTable` holds the cells of any format, and a `ParsedTable` their values."""
