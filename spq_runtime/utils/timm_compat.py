"""The timm names that are available only from its private modules."""

from timm.models._features import FeatureGetterNet, feature_take_indices
from timm.models._hub import download_from_hf

__all__ = ["FeatureGetterNet", "download_from_hf", "feature_take_indices"]
