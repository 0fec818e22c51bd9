"""Simulated time: the clients' devices, rounds that close early, and asynchronous rounds."""
