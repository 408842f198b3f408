"""The results of the estimators as frames: predictions, draws, effects and trajectories."""
