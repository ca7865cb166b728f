"""The latency that each scale mode adds to the static model."""

from collections.abc import Mapping
from typing import Any

DYNAMIC_MODES = ("minmax", "percentile", "minmax-pytorch", "percentile-pytorch")  # these measure every activation


def compute_added_latency(rows: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return each scale mode's added latency, and its ratio to the latency that `predicted` adds.

    `rows` maps variant names to the result rows of one batch size. If `predicted` adds less than its noise, the ratio
    would be arbitrary, so a lower bound replaces it. The bound divides by the upper end of the confidence interval.
    """
    added = {}
    for name in ("predicted", "token", *DYNAMIC_MODES):
        if ratio := rows.get(name, {}).get("time_over_static"):
            static_milliseconds = rows["static"]["milliseconds"]
            milliseconds, noise = static_milliseconds * (ratio["ratio"] - 1), static_milliseconds * ratio["noise"]
            added[name] = {"milliseconds": milliseconds, "noise": noise, "within_noise": ratio["within_noise"]}
    if predicted := added.get("predicted"):
        for mode in (added[name] for name in DYNAMIC_MODES if name in added):
            if predicted["milliseconds"] > predicted["noise"]:
                mode["over_predicted"] = mode["milliseconds"] / predicted["milliseconds"]
            elif upper_bound := abs(predicted["milliseconds"]) + predicted["noise"]:
                mode["over_predicted_at_least"] = mode["milliseconds"] / upper_bound
    return added
