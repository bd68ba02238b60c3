"""Speed, memory and error of the kernels and losses, beside their peers."""
