"""Accuracy studies."""
