"""Secure aggregation, but for the masks: what is summed over clients, in which whole numbers, and what stays behind."""
