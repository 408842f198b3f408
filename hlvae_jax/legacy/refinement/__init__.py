"""Prediction with the ensemble of saved format 1, which refines the output of a fitted VAE.

Each member predicts a cell's distribution from all other cells. There is no training code, and the
formulas and constants here must stay as they are, because the saved parameters depend on them.
"""
