"""The one step loop, and its three forms: ordinary steps, stacked clients and replayed graphs."""
