"""Training on large files: memory, time per pass, and what the fused op gives the whole loop."""
