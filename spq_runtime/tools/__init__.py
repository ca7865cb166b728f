"""Code that only the commands and the studies use."""
