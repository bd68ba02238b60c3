"""Benchmarks: kernels, accuracy tables, scale and traffic."""
