"""The published studies and their results."""
