"""What is computed without a gradient: tests, streams and advice on N."""
