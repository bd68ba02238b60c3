"""The sketch Σℓ as an operator: its arguments, its gradient and its reference in plain PyTorch."""
