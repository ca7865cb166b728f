"""Calibration, which computes quantized tensors from a float model and images. Inference does not import it."""
