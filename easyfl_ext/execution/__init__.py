"""Runs jobs inline, on worker processes or on Ray. The results, and their order, are the same on each."""
