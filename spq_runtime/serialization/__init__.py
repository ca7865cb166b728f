"""Save and load model files. docs/format.md specifies the format."""
