"""The `spq kernels` command."""

from __future__ import annotations

import json
from collections import Counter
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from spq_runtime.cli import options
from spq_runtime.cli.report import print_results, print_table
from spq_runtime.errors import ConfigError

if TYPE_CHECKING:
    from spq_kernels.analysis.sass import MachineCode
    from spq_kernels.plans.targets import Target
    from spq_kernels.runtime.launch import Launch

_COLUMNS = {
    "launch": "{name}",
    "variant": "{variant}",
    "bits": "{operand_bits}",
    "tile": "{tile[rows]}x{tile[subtiles]}*{tile[columns]}x{tile[depth]}",
    "warps": "{tile[warps]}",
    "stages": "{tile[stages]}",
    "registers": "{registers}",
    "spills": "{spill_bytes}",
    "shared": "{shared_bytes}",
    "occupancy": "{occupancy:.0%}",
    "loop": "{loop_instructions}",
    "epilogue": "{epilogue_instructions}",
    "µs": "{roofline_microseconds:.2f}",
    "bound": "{bound}",
}


def kernels(
    name: options.Model,
    arch: Annotated[Literal["sm_86", "sm_90"], Option(help="sm_86 is an RTX 3090, sm_90 an H100.")],
    batch_size: options.BatchSize = 64,
    scales: options.OptionalScales = None,
    bits: options.OptionalBits = None,
    image_size: options.ImageSize = None,
    model_kwargs: options.ModelKwargs = None,
    as_json: options.Json = False,
) -> None:
    """Compile each launch of a forward pass and describe its machine code. Needs no GPU."""
    config = options.build_config(name, bits, scales)
    if find_spec("triton") is None:
        raise ConfigError("compiling the kernels needs Triton, which is not installed; it runs on Linux")

    import torch
    import triton

    from spq_kernels.analysis.sass import read_machine_code
    from spq_kernels.plans.targets import TARGETS
    from spq_runtime.tools.benchmark.host import measure_host_time
    from spq_runtime.tools.benchmark.launch_listing import build_meta_model, list_launches
    from spq_runtime.tools.checkpoints.model_factory import is_saved_file, open_model

    if triton.knobs.runtime.interpret:
        raise ConfigError("kernels cannot be compiled under TRITON_INTERPRET=1; unset it")
    is_saved = is_saved_file(name)  # a saved model is called at `image_size`, and a timm model is built for it
    with torch.device("cpu" if is_saved else "meta"):
        model = open_model(
            name,
            pretrained=False,
            image_size=None if is_saved else image_size,
            model_kwargs=options.parse_model_kwargs(model_kwargs),
        )
    target, meta_model = TARGETS[arch], build_meta_model(model, config)
    planned_launches = list_launches(meta_model, batch_size, target, image_size=image_size)
    launches = [
        _describe_launch(*pair, target)
        for pair in zip(planned_launches, read_machine_code(planned_launches, target), strict=True)
    ]
    host = measure_host_time(meta_model, batch_size, target, image_size)
    results = {
        "model": name,
        "quantization": meta_model.quantization.describe(),
        "arch": arch,
        "triton": triton.__version__,
        "batch_size": batch_size,
    }
    total_microseconds = sum(launch["roofline_microseconds"] for launch in launches)
    if as_json:
        print_results(
            results | {"roofline_microseconds": total_microseconds, "host": host, "launches": launches}, as_json
        )
        return
    print_results(results, as_json)
    _print_launches(launches)
    print(f"{len(launches)} launches, {total_microseconds:.1f} µs at the {target.name}'s roofline.")
    print("Those times are calculated, not measured. Spills and shared memory are in bytes.")
    print("A call takes {milliseconds:.2f} ms on this host, and timm's {timm_milliseconds:.2f} ms.".format(**host))


def _describe_launch(launch: Launch, code: MachineCode, target: Target) -> dict[str, Any]:
    from spq_kernels.analysis.roofline import compute_occupancy, compute_roofline
    from spq_kernels.plans.serialization import describe_tile

    occupancy = compute_occupancy(target, code.num_warps, code.registers, code.shared_bytes)
    lower_bound = compute_roofline(target, launch.cost)
    return {
        "name": launch.name,
        "variant": launch.plan.variant,
        "tile": describe_tile(launch.tile),
        "dependent": launch.plan.use_pdl,
        "programs": launch.program_count,
        "operand_bits": launch.cost.operand_bits,
        "registers": code.registers,
        "spill_bytes": code.spill_bytes,
        "shared_bytes": code.shared_bytes,
        "resident_blocks": occupancy.blocks,
        "occupancy": occupancy.fraction,
        "loop_instructions": code.loop.total(),
        "loop_unrolled": code.unrolled,
        "epilogue_instructions": code.epilogue.total(),
        "roofline_microseconds": lower_bound.microseconds,
        "bound": lower_bound.bound,
    }


def _print_launches(launches: list[dict[str, Any]]) -> None:
    """Print one row per distinct launch, with the number of times it occurs."""
    rows = [
        (count, *(template.format(**json.loads(launch)).replace("None", "") for template in _COLUMNS.values()))
        for launch, count in Counter(map(json.dumps, launches)).items()
    ]
    print_table(("count", *_COLUMNS), rows)
