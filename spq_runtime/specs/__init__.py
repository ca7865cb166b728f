"""Immutable descriptions of a model and its quantizers, shared by the other packages."""
