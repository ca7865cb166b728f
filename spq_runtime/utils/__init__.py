"""Helpers for files, hooks, module copies, CUDA graphs and PyTorch's global modes."""
