"""Build a model from a timm name, a training checkpoint or a hub repository."""
