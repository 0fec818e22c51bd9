"""A run across real machines: a server without data, sites that keep theirs, and a link that carries bytes."""
