"""Separate organisations: the ServerApp and the ClientApp for Flower. See docs/flower.md."""
