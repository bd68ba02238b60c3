"""How good the estimates in linear time are, on real data: their errors, and what training with them reaches."""
