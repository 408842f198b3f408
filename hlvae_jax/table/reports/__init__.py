"""Assessment of a fitted estimator: hold-out evaluation, plots and the HTML report."""
