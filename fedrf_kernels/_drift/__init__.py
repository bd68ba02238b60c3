"""The drift detector: reading tables, the two tests, and the scores that explain an alarm."""
