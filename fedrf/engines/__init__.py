"""Engines carry messages between the server and the clients, and do nothing else."""
