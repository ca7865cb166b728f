"""Utilities for verifying and testing the kernels. Running a model does not need them."""
