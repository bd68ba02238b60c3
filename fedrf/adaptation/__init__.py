"""What a target can learn from its own unlabelled rows. Both families of methods use it."""
