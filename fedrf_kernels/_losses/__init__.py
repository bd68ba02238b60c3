"""The losses, and what they share: weights, classes, the median and ranks."""
