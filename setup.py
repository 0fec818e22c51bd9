"""The package's metadata is in pyproject.toml; this file serves tools that call setup.py."""

from setuptools import setup

setup()
