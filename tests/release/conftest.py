collect_ignore = ["write.py"]  # It runs only on the first release.
