"""Deterministic rules between the cells of a table, such as "total = a + b" or "constant(height)".

Layout
------
kinds/
    Defines each kind of rule in one module, with the function that detects it in arrays.
parse.py
    Parses the text of a declared rule into a `Statement`.
enforce.py
    Applies all rules to arrays: derives cells from observed ones, and adjusts predictions.
    `table/imputation/enforcer.py` extends this to quantiles, level probabilities and draws.
fitting/
    Determines a table's rules in `fit`. It translates statements into rules, detects further
    rules, and formats those as text.

The import order is kinds/, this directory, `table/schema`, `table/encoding`, fitting/. So only
fitting/ may use the schema.

To add a kind of rule
---------------------
1. Subclass `Rule` in a new module of kinds/, as a frozen dataclass whose fields are JSON values.
   Implement `find_violations`, `propagate_constraints` and `enforce`.
2. In enforce.py, add the class to `RULE_CLASSES`, so that it can be loaded, and to the sequence in
   `enforce_rules`. If the model must not receive some cells, extend `select_model_input`.
3. To let users declare it, add its syntax to parse.py and a branch to fitting/translate.py.
4. To detect it, write a `detect_*` function beside the class, call it from a stage in
   fitting/detect.py, and add its text to fitting/format.py.
"""
