"""An op-by-op comparison of a quantized model with its fake-quantized model.

Each op starts from the quantized model's values, so that a rounding tie cannot propagate.
"""

import torch

import spq_kernels as ops
from spq_kernels.ops import intercept_ops
from spq_kernels.reference.rounding import evaluate_scale, from_channel_major

FP16_EPSILON = 2**-10


def _record_op_calls(model, images):
    """Return each op call and its results, in order. A fused MLP is recorded as its two linear ops."""
    calls = []

    def record_call(call):
        if call.name == "mlp":
            x, fc1, activation, hidden, *rest = call.arguments
            return ops.linear_residual(hidden.codes(ops.linear_activation(x, fc1, activation, hidden)), *rest)
        calls.append((call, call.run()))
        return calls[-1][1]

    with intercept_ops(record_call):
        model.forward_features(images)
    return calls


def _assert_close(actual, expected, tolerance):
    torch.testing.assert_close(actual.float(), expected, rtol=0, atol=tolerance * expected.abs().max().item())


def _check_codes(site, quantized_site, x, codes, ranges, tolerance=1e-5):
    """Return `codes` dequantized. They must match `site` for an input within `tolerance * max(|x|)` of `x`."""
    values = codes.values if codes.values.ndim == 3 else from_channel_major(codes.values, *x.shape[:2])
    actual, largest = (values - quantized_site.zero_point) * evaluate_scale(codes.scale), x.abs().max()
    low, high = (site(x + sign * tolerance * largest, ranges) + sign * 1e-5 * largest for sign in (-1, 1))
    mismatches = (actual < low) | (actual > high)
    assert not mismatches.any(), f"{mismatches.sum()} codes differ from the fake quantizer's"
    return actual


def assert_simulates(network, model, images):
    calls = _record_op_calls(model, images)
    linears = iter([(call, results) for call, results in calls if call.name.startswith("linear")])
    attentions = iter([call for call, _ in calls if call.name == "attention"])
    logits, embedded = model(images), model.patch_embed(*model.patch_embed.apply_stem(images, None))

    batch = network.embedding(images)
    _assert_close(embedded.residual, batch.residual, 4 * FP16_EPSILON)
    torch.testing.assert_close(embedded.ranges, batch.ranges, rtol=0, atol=8 * FP16_EPSILON)
    batch = batch._replace(residual=embedded.residual.float(), ranges=embedded.ranges)
    for layer, quantized_layer in zip(network.layers, model.encoder.layers, strict=True):
        if hasattr(layer, "bias_table"):
            layer.bias_table.copy_(layer.bias_table.half())
        for linear, shape in layer.spec.linears.items():
            (call, results), site = next(linears), layer.sites[shape.site]
            if linear == "proj":
                parts = zip(layer.split_qkv(batch).items(), next(attentions).arguments, strict=False)
                qkv = [
                    _check_codes(layer.sites[n], quantized_layer.sites[n], x, codes, batch.ranges)
                    for (n, x), codes in parts
                ]
                batch = batch._replace(intermediate=torch.cat(qkv, -1))
            tolerance = FP16_EPSILON if site.format.hadamard else 1e-5
            x = _check_codes(
                site,
                quantized_layer.sites[shape.site],
                layer.get_linear_input(linear, batch),
                call.arguments[0],
                batch.ranges,
                tolerance,
            )
            batch = layer.apply_linear_output(linear, batch, layer.linears[linear](x))
            if call.name == "linear_residual":
                _assert_close(results[0], batch.residual, FP16_EPSILON)
                batch = batch._replace(residual=results[0].float())
    assert next(linears, None) is None
    _assert_close(logits, network.apply_head(batch), 4 * FP16_EPSILON)
