"""Accuracy comparisons between quantization settings, and analysis of a model's scales."""
