"""A run from files: the coordinator, the sites, the handshake between them, and the folder that it writes."""
