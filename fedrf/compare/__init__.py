"""Distances between data sets on the disk: ``fedrf sketch`` and ``fedrf mmd``."""
