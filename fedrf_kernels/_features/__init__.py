"""Kernels, bandwidths and seeded frequencies."""
