"""The section `attack`: hostile clients, and the built-in attacks."""
