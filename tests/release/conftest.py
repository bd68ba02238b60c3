collect_ignore = ["write.py", "second/write.py"]  # Each runs only on its own release.
