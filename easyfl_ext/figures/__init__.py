"""The numbers that a run logs: their weighted means, when they are read, and which way is better."""
