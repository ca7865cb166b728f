"""Benchmarks of quantized models against each other and against float PyTorch. docs/speed.md gives the method."""
