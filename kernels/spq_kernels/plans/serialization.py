"""The JSON form of tiles, plans and problems, as `spq kernels`, `spq tune` and the GPU reports print it.

The keys are a documented interface, so they are listed here and do not follow the Python names.
"""

from typing import Any

from spq_kernels.plans.attention import AttentionProblem
from spq_kernels.plans.float_ops import DenseProblem, NormalizationProblem, PatchEmbeddingProblem
from spq_kernels.plans.matmul import LinearProblem, MlpProblem, NormedQkvProblem, ResidualNormProblem
from spq_kernels.plans.plan import FixedTileProblem, Plan, Problem, TileConfig

# Maps each field of TileConfig, Plan and the Problem classes to its JSON key.
_JSON_KEYS = {
    # TileConfig
    "block_m": "rows",
    "subtile_n": "columns",
    "subtile_count": "subtiles",
    "block_k": "depth",
    "num_warps": "warps",
    "num_stages": "stages",
    "max_registers": "registers",
    "store_vector_width": "vec",
    "n_group_count": "bands",
    "is_resident": "resident",
    "use_wgmma": "wgmma",
    # Plan
    "variant": "variant",
    "tile": "tile",
    "mma_bits": "bits",
    "use_pdl": "dependent",
    # Problem and its subclasses
    "m": "rows",
    "n": "columns",
    "k": "depth",
    "k_bytes": "depth",
    "name": "name",
    "width": "width",
    "output": "output",
    "operands": "operands",
    "epilogue": "epilogue",
    "section_count": "sections",
    "min_subtile_n": "unit",
    "is_specializable": "specializable",
    "follows_norm": "follows_norm",
    "hidden_features": "hidden",
    "query_count": "queries",
    "key_count": "keys",
    "head_dim": "head",
    "is_windowed": "windowed",
    "softmax": "softmax",
    "supports_gluon": "supports_gluon",
}

_PROBLEM_NAMES: dict[type[Problem], str] = {
    AttentionProblem: "Attention",
    DenseProblem: "Dense",
    FixedTileProblem: "Fixed",
    LinearProblem: "Matmul",
    MlpProblem: "Mlp",
    NormalizationProblem: "Normalization",
    NormedQkvProblem: "NormedQkv",
    PatchEmbeddingProblem: "PatchEmbedding",
    ResidualNormProblem: "ResidualNorm",
}


def _describe_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        _JSON_KEYS[name]: describe_tile(value) if isinstance(value, TileConfig) else value
        for name, value in fields.items()
    }


def describe_tile(tile: TileConfig) -> dict[str, Any]:
    """Return the JSON object for `tile`."""
    return _describe_fields(tile._asdict())


def describe_plan(plan: Plan) -> dict[str, Any]:
    """Return the JSON object for `plan`, with the keys `variant`, `tile`, `bits` and `dependent`."""
    return _describe_fields(plan._asdict())


def describe_problem(problem: Problem) -> dict[str, Any]:
    """Return the JSON object for `problem`: its `name`, then its fields."""
    return {"name": _PROBLEM_NAMES[type(problem)]} | _describe_fields(vars(problem))
