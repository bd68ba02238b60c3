"""The exact loss in plain PyTorch, a tile of pairs at a time."""
