"""Reports on compiled kernels: machine code, roofline and timings."""
