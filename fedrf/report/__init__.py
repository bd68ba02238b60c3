"""A run's result for people: ``facts`` in a few lines, and ``page`` as one self-contained HTML file."""
