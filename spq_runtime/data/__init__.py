"""Convert images and labels from directories, tensors and data loaders into model inputs."""
