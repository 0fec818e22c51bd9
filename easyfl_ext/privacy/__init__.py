"""Differential privacy: one accountant, secret randomness, and the mechanisms for a client or a sample as the unit."""
