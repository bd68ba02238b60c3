"""A run, from files or from Python: the coordinator, the sites, the handshake between them, and its results."""
