"""Calibration methods. Each method's module defines `calibrate(context)`, which `pipeline.METHODS` lists."""
