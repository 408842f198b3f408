"""The conversion of a frame and its schema to the arrays and the models of `core`."""
