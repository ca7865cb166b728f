"""The quantized encoder's modules and their replay. This package does not depend on timm's model classes."""
