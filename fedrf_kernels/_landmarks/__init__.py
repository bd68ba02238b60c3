"""The loss by landmarks in plain PyTorch. ``csrc/cpu/loss`` has the same for a CPU, with the same draws."""
