"""How good a model is, and how far to trust it: scores, calibration and warnings, for every method alike."""
