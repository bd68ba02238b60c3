"""From what a site keeps to the rows that it trains on. ``site_data.py`` shows the whole way."""
