"""Generators of the tables and plots in the docs."""
