"""What crosses the network, what it costs and what it gives away."""
