"""From the files that a client keeps to the rows that it trains on. ``client_data.py`` shows the whole way."""
