"""Quicker ways to the step loop's result: reused models, stacked clients, and lanes with graphs on a GPU."""
