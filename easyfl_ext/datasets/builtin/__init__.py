"""Data sets that have a name: generated ones, and well-known ones that can be downloaded."""
