"""The CUDA back end. It is imported on first use, since Triton exists on Linux only."""
