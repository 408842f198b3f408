"""Prediction from the models of earlier saved formats, which can no longer be trained."""
