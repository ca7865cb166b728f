"""Speed measurements and the GPU report."""
