"""Print the results of `spq bench` and `spq tune` as text."""

from typing import Any

from spq_runtime.cli.report import print_table

PAPER_RATIOS = "40–52× for min/max and 507–1025× for percentile"


def _format_latency(row: dict[str, Any]) -> tuple[str, str]:
    return f"{row['milliseconds']:.4g}", f"{row['p10']:.4g} to {row['p90']:.4g}"


def _format_ratio(row: dict[str, Any], key: str, template: str, offset: int) -> str:
    if key not in row or (row[key]["ratio"], row[key]["noise"]) == (
        1,
        0,
    ):  # no baseline ran, or this row is the baseline
        return ""
    return template.format(row[key]["ratio"] - offset) + " (within noise)" * row[key]["within_noise"]


def format_added_latency(added: dict[str, Any]) -> tuple[str, str]:
    """Format one entry of `compute_added_latency` as (added time, ratio to the time that `predicted` adds)."""
    time = f"{1e3 * added['milliseconds']:+,.0f} µs" + " (within noise)" * added["within_noise"]
    for key, prefix in (("over_predicted", ""), ("over_predicted_at_least", "over ")):
        if key in added:
            return time, f"{prefix}{added[key]:,.{int(added[key] < 10)}f}×"
    return time, ""


def _print_added_latency(rows: list[dict[str, Any]]) -> None:
    print("\nLatency that each scale mode adds to the static model's.")
    print_table(
        ("batch", "contender", "added", "over predicted's"),
        ((row["batch_size"], row["contender"], *format_added_latency(row["added"])) for row in rows),
    )
    if any("over_predicted_at_least" in row["added"] for row in rows):
        print('"Over" is a lower bound: in those rows, the time that predicted adds is within noise.')
    if any(row["contender"] == "predicted" and not row["predicted_sites"] for row in rows):
        print("No scale varies in this calibration, so predicted evaluates its polynomials but equals static.")


def _print_scale_computation(rows: list[dict[str, Any]]) -> None:
    print("\nThe scale computation of one pass, timed alone. The time of predicted is an upper bound.")
    cells = []
    for row in rows:
        summary = row["scale_computation"]
        ratio = _format_ratio(summary, "over_predicted", "{:,.1f}×", 0)
        cells.append((row["batch_size"], row["contender"], *_format_latency(summary), ratio))
    print_table(("batch", "contender", "ms", "10% to 90%", "over predicted"), cells)
    print(f"The paper reports {PAPER_RATIOS}.")


def print_benchmark(results: dict[str, Any]) -> None:
    library = (results := {"library": "timm"} | results)["library"]
    print("{model}, {bits}, {weights} weights, on {device}. {library} runs in {float_dtype}.".format(**results))
    if results["backend"] != "triton":
        print(f"No GPU is used: this times the {results['backend']}, and does not measure the kernels.")
    rows = [row for row in results["latency"] if "error" not in row]
    ratios = {f"speedup over {library}": ("speedup", "{:.2f}x", 0)}
    if any("fp16-accumulation" in row["contender"] for row in rows):
        ratios["over fp32 accumulation"] = "speedup_over_fp32_accumulation", "{:.2f}x", 0
    ratios["time over static"] = "time_over_static", "{:+.1%}", 1
    print_table(
        ("batch", "contender", "ms", "10% to 90%", "images/s", *ratios, "peak MB", "KL", "agreement"),
        (
            (
                *(row["batch_size"], row["contender"], *_format_latency(row), f"{row['images_per_second']:,.0f}"),
                *(_format_ratio(row, *ratio) for ratio in ratios.values()),
                "" if row["peak_megabytes"] is None else f"{row['peak_megabytes']:,.0f}",
                *(("", "") if row["kl"] is None else (f"{row['kl']:.4f}", f"{row['agreement']:.0f}%")),
            )
            for row in rows
        ),
    )
    print(f"Speedups are over the fastest {library} row. KL and agreement use {results['check_images']} images.")
    if scale_mode_rows := [row for row in rows if "added" in row]:
        _print_added_latency(scale_mode_rows)
    if isolated_rows := [row for row in rows if "milliseconds" in row.get("scale_computation", ())]:
        _print_scale_computation(isolated_rows)
    for row in results["latency"]:
        if "error" in row:
            print("{contender} failed at batch {batch_size}: {error}".format(**row))
        elif error := row.get("scale_computation", {}).get("error"):
            print(f"The scale computation of {row['contender']} failed at batch {row['batch_size']}: {error}")


def print_tuning(results: dict[str, Any]) -> None:
    def format_row(row: dict[str, Any]) -> list[str]:
        name, *sizes = row["problem"].values()
        tile = "{rows}x{subtiles}*{columns}x{depth}".format(**row["tile"]) * (row["variant"] != "unfused")
        times = ("" if row[key] is None else f"{row[key]:.4f}" for key in ("default_milliseconds", "milliseconds"))
        return [row["batch_size"], name, " ".join(map(str, sizes)), f"{row['variant']} {tile}", *times]

    rows = results["tuned"]
    if rows:
        print_table(("batch", "problem", "sizes", "plan", "default ms", "tuned ms"), map(format_row, rows))
    for row in results["passes"]:
        print("A pass at batch {batch_size}: {milliseconds:.3f} ms, from {default_milliseconds:.3f}.".format(**row))
    for row in results["dependent"]:
        status = "wrong; please report this" if row["wrong"] else "kept" if row["kept"] else "not kept"
        times = "{milliseconds:.3f} ms against {serial_milliseconds:.3f}".format(**row)
        print(f"Dependent launch at batch {row['batch_size']}: {times}, {status}.")
    print(f"{len(rows)} new shapes are in {results['cache']}.")
    if wrong_count := sum(len(row["wrong"]) for row in rows):
        print(f"{wrong_count} plans differed from the reference and were excluded; please report this.")
    if results["remaining"]:
        print(f"The time limit was reached with {results['remaining']} shapes left; run the same command to continue.")
