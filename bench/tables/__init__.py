"""FedRF-Adapt's accuracy tables on our data, with baselines and sweeps: ``python -m bench.tables DATA``."""
