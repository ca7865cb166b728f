"""Read model and preprocessing settings from the `args` that the training scripts of timm, DeiT and MAE save."""

from argparse import Namespace
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

WEIGHT_LOADING_ARGUMENTS = ("pretrained", "checkpoint_path")  # arguments of timm.create_model that load weights
_PREPROCESSING_OPTIONS = ("mean", "std", "crop_pct", "crop_mode", "interpolation")

Settings = dict[str, Any]


def get_options(content: Any) -> Settings:
    """Return the `args` entry of the checkpoint `content`, a Namespace or a dict, as a dict."""
    args = content.get("args") if isinstance(content, dict) else None
    return vars(args) if isinstance(args, Namespace) else args if isinstance(args, dict) else {}


def read_training_args(options: Settings) -> tuple[Settings, Settings]:
    """Return (arguments for timm.create_model, entries for `pretrained_cfg`), both empty for an unknown script."""
    if "model" in options and ("gp" in options or isinstance(options.get("model_kwargs"), dict)):
        return _read_timm_options(options)
    if options.keys() & {"train_interpolation", "blr"} and isinstance(options.get("input_size"), int):
        return _read_deit_or_mae_options(options)
    return {}, {}


def _read_timm_options(options: Settings) -> tuple[Settings, Settings]:
    size = options.get("input_size") or options.get("img_size")
    arguments = {"img_size": tuple(size[-2:]) if isinstance(size, list | tuple) else size}
    arguments |= {"global_pool": options.get("gp")} | (options.get("model_kwargs") or {})
    config = {name: options[name] for name in _PREPROCESSING_OPTIONS if options.get(name)}
    if "class_map" in options:
        config["class_map"] = str(options["class_map"] or "")  # "" records that train.py ran without one
    return {k: v for k, v in arguments.items() if v is not None and k not in WEIGHT_LOADING_ARGUMENTS}, config


def _read_deit_or_mae_options(options: Settings) -> tuple[Settings, Settings]:
    """Return what the scripts of DeiT (which has `train_interpolation`) and MAE (which has `blr`) hard-code."""
    size = options["input_size"]
    is_uncropped = size > 224 if "blr" in options else size <= 32
    crop_pct = 1.0 if is_uncropped else options.get("eval_crop_ratio") or options.get("crop_pct") or 0.875
    config: Settings = {"crop_pct": crop_pct, "interpolation": "bicubic"}
    if options.get("imagenet_default_mean_and_std", True):  # forks disagree on the statistics if it is False
        config |= {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
    return {"img_size": size} | ({"global_pool": "avg"} if options.get("global_pool") is True else {}), config
