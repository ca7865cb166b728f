import copy
import math
import weakref

import pytest
import timm
import torch
from PIL import Image

from spq_runtime import DataError
from spq_runtime.data.loading import load_images
from spq_runtime.metrics import accumulate_logits, compare_logits, compute_logits, score_model
from tests.small_models import compute_relative_error, make_images, make_swin, make_vit, quantize_with_random_images


def get_defined_means(scores):
    return {name: value for name, value in scores.compute_means().items() if value is not None}


def test_compute_logits_batches_files_and_tensors_in_order(tmp_path):
    model = timm.create_model("test_vit", img_size=32, num_classes=7).eval()
    paths = [tmp_path / f"{i}.png" for i in range(5)]
    for i, path in enumerate(paths):
        Image.new("RGB", (40, 40), (50 * i, 0, 200)).save(path)
    images = load_images(paths, model)
    expected, sizes = model(images), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    torch.testing.assert_close(compute_logits(model, paths, batch_size=2), expected)
    torch.testing.assert_close(compute_logits(model, images, batch_size=3), expected)
    assert sizes == [2, 2, 1, 3, 2]


def test_top1_and_top5_count_label_ranks():
    descending = -torch.arange(8.0).expand(4, 8)
    scores = compare_logits(None, descending, torch.tensor([0, 1, 4, 5]))
    assert scores.top5.tolist() == [100, 100, 100, 0]
    assert get_defined_means(scores) == {"images": 4, "top1": 25, "top5": 75}


def test_top5_accepts_fewer_than_five_classes():
    assert compare_logits(None, torch.eye(2), torch.tensor([0, 0])).top5.tolist() == [100, 100]


def test_kl_uses_float_model_as_reference_without_labels():
    scores = compare_logits(torch.tensor([[0.9, 0.1], [0.3, 0.7]]).log(), torch.tensor([[0.4, 0.6], [0.3, 0.7]]).log())
    kl = 0.9 * math.log(0.9 / 0.4) + 0.1 * math.log(0.1 / 0.6)
    assert scores.kl.tolist() == pytest.approx([kl, 0])
    assert get_defined_means(scores).keys() == {"images", "agreement", "kl", "error", "cosine"}
    assert (scores.compute_means()["agreement"], scores.compute_means()["kl"]) == pytest.approx((50, kl / 2))


def test_mismatched_shapes_do_not_broadcast():
    with pytest.raises(DataError, match="differ"):
        compare_logits(torch.zeros(1, 3), torch.zeros(4, 3))
    with pytest.raises(DataError, match="labels"):
        compare_logits(None, torch.zeros(4, 3), torch.tensor([0]))


def test_error_and_cosine_match_known_values():
    scores = compare_logits(torch.tensor([[3.0, 0], [0, 4]]), torch.tensor([[0.0, 4], [0, 4]]))
    assert (scores.error, scores.cosine.tolist()) == (1, [0, 1])


def test_single_output_has_no_kl_or_agreement():
    scores = compare_logits(torch.tensor([[3.0], [4]]), torch.tensor([[4.0], [-3]]), torch.tensor([0, 0]))
    assert get_defined_means(scores) == pytest.approx({"images": 2, "error": 2**0.5, "cosine": 0})
    float_model = make_vit(num_classes=1)
    w8a8_report, record = (
        quantize_with_random_images(copy.deepcopy(float_model), weight_bits=x, activation_bits=x).record for x in (8, 2)
    )
    assert (record.kl, record.agreement) == (None, None) and record.error > 5 * w8a8_report.error > 0


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_outputs_are_rejected(value):
    finite, non_finite = torch.eye(2), torch.tensor([[value, 0], [0, 1]])
    for pair, model_name in (
        ((finite, non_finite), "the model"),
        ((non_finite, finite), "the float model"),
        ((None, non_finite), "the model"),
    ):
        with pytest.raises(DataError, match=f"{model_name} gives NaN"):
            compare_logits(*pair)


@pytest.mark.parametrize(
    ("make_model", "options", "get_patches"),
    [
        (make_vit, {"num_classes": 0, "reg_tokens": 2}, lambda model, x: model.forward_features(x)[:, 3:]),
        (make_vit, {"features_only": True, "out_indices": (1,)}, lambda model, x: model(x)[0].flatten(2).mT),
        (make_swin, {"global_pool": ""}, lambda model, x: model.forward_features(x).flatten(1, 2)),
    ],
)
@torch.no_grad()
def test_backbone_is_scored_by_features(make_model, options, get_patches):
    float_model = make_model(**options)
    model, images = (
        quantize_with_random_images(copy.deepcopy(float_model), weight_bits=3, activation_bits=3),
        make_images(float_model, 20),
    )
    assert {name for name, score in model.record.get_scores().items() if score} == {"error", "cosine", "patch_cosine"}
    scores = get_defined_means(score_model(model, float_model, images, batch_size=7))
    patches = [get_patches(variant, images) for variant in (model, float_model)]
    outputs = [
        variant(images)[0] if "features_only" in options else variant(images) for variant in (model, float_model)
    ]
    embeddings = [y if y.ndim == 2 else x.mean(1) for x, y in zip(patches, outputs, strict=True)]
    nearest = [torch.cosine_similarity(x[:, None], x, -1).fill_diagonal_(-1).argmax(1) for x in embeddings]
    expected = {
        "images": 20,
        "error": compute_relative_error(*outputs),
        "cosine": torch.cosine_similarity(*(y.flatten(1) for y in outputs)).mean().item(),
        "patch_cosine": torch.cosine_similarity(*patches, -1).mean().item(),
        "neighbour_agreement": 5 * torch.eq(*nearest).sum().item(),
    }
    assert scores == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("class_count", [1, 10])
def test_accumulated_scores_match_single_batch_and_release_logits(class_count):
    torch.manual_seed(0)
    model, float_model = (make_vit(depth=1, num_classes=class_count) for _ in range(2))
    images, labels = make_images(model, 23), torch.arange(23) % class_count
    float_logits = compute_logits(float_model, images)
    expected = get_defined_means(compare_logits(float_logits, compute_logits(model, images), labels))
    storages, live_counts = [], []

    def count_live_outputs(module, inputs, logits):
        storages.append(weakref.ref(logits.untyped_storage()))
        live_counts.append(sum(storage() is not None for storage in storages))

    model.register_forward_hook(count_live_outputs)
    for reference in (float_model, float_logits):
        accumulator = accumulate_logits(model, reference, images, batch_size=4)
        assert get_defined_means(accumulator.compute_scores(labels)) == pytest.approx(expected, rel=1e-4)
        assert torch.equal(accumulator.get_predictions(), float_logits.argmax(1))
    assert max(live_counts) <= 2
