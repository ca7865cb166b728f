"""The timm names of the models that are benchmarked, and their titles in the docs."""

TITLES = {
    (DEIT_T := "deit_tiny_patch16_224"): "DeiT-T",
    (DEIT_S := "deit_small_patch16_224"): "DeiT-S",
    (VIT_S := "vit_small_patch16_224"): "ViT-S",
    (DEIT_B := "deit_base_patch16_224"): "DeiT-B",
    (VIT_B := "vit_base_patch16_224"): "ViT-B",
    (SWIN_T := "swin_tiny_patch4_window7_224"): "Swin-T",
    (SWIN_S := "swin_small_patch4_window7_224"): "Swin-S",
    (SWIN_B := "swin_base_patch4_window7_224"): "Swin-B",
    (VIT_L := "vit_large_patch14_clip_336"): "ViT-L/14, 336 px",
    (DINOV2 := "vit_base_patch14_dinov2"): "DINOv2-B, 518 px",
    (DINOV2_S := "vit_small_patch14_dinov2"): "DINOv2-S",
}
MODELS = (DEIT_T, DEIT_S, VIT_S, DEIT_B, VIT_B, SWIN_S, SWIN_B)  # models with speed targets at 224 px
LONG_MODELS = (VIT_L, DINOV2)  # models with long token sequences
DRY_RUN_MODEL = "rehearsal"  # a tiny ViT, for a dry run on the CPU
ATTENTION = "attention"  # used as a model name to select the attention op alone
ATTENTION_BATCH_SIZE = 16
OTHER_BATCH_SIZES = (3, 24, 200)  # sizes that no default plan was chosen for


def get_batch_sizes(model: str) -> tuple[int, ...]:
    """Return the batch sizes at which a model's speed is reported."""
    return (8,) if model == DRY_RUN_MODEL else (16,) if model in LONG_MODELS else (64, 1)
