"""The files of SPSS, Stata and SAS: stored values, and the metadata that decodes them."""
