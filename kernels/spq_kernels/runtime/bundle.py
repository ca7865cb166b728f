"""Kernels compiled ahead of time: one zip file for each architecture, with the cubins and a JSON manifest.

The manifest holds the target and the tuned plans that the kernels were selected with. Plan selection is deterministic,
so with those a recording asks for the same kernels on any GPU of that architecture.
"""

import hashlib
import json
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

from spq_kernels.backends import DeviceError
from spq_kernels.compatibility import set_variable
from spq_kernels.plans.cache import PlanSource, use_plan_source
from spq_kernels.plans.targets import Target
from spq_kernels.runtime.launch import Launch
from spq_kernels.runtime.specialization import Binary, KernelSpecialization, specialize_launch

_MANIFEST_NAME = "manifest.json"
# The part of Triton's metadata that a launch needs.
_METADATA_FIELDS = (
    *("name", "shared", "num_warps", "tmem_size", "tensordesc_meta"),
    *("global_scratch_size", "profile_scratch_size"),
)


@cache
def compute_source_digest() -> str:
    """Return a digest of this package's source and measured plans, which determine the kernels and their arguments."""
    root = Path(__file__).parents[1]
    paths = sorted(path for pattern in ("*.py", "*.json") for path in root.rglob(pattern))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()[:16]


def get_member_name(specialization: KernelSpecialization) -> str:
    """Return a file name that identifies the kernel in any process."""
    digest = hashlib.sha256(repr(specialization).encode()).hexdigest()[:32]
    return f"{specialization.kernel.__name__.strip('_')}-{digest}.cubin"


@dataclass(eq=False)
class KernelBundle:
    """The kernels of one architecture. `properties` is JSON data that describes what they were compiled for."""

    plans: PlanSource
    properties: dict[str, Any]
    source_digest: str = field(default_factory=compute_source_digest)
    binaries: dict[str, Binary] = field(default_factory=dict)  # by member name
    _lookup_cache: dict[KernelSpecialization, Binary] = field(default_factory=dict)

    def get_binaries(self, launches: Sequence[Launch], target: Target) -> list[Binary]:
        """Return the binary of each launch. Raises DeviceError for one that the bundle does not have."""
        return [self._get_binary(launch, specialize_launch(launch, target)) for launch in launches]

    def _get_binary(self, launch: Launch, specialization: KernelSpecialization) -> Binary:
        binary = self._lookup_cache.get(specialization) or self.binaries.get(get_member_name(specialization))
        if binary is None:
            raise DeviceError(
                f"the precompiled kernels have no {launch.name} kernel for {launch.problem}. They cover the model as "
                "it was compiled, with no hooks on its blocks; compile them again, or load the model without kernels"
            )
        self._lookup_cache[specialization] = binary
        return binary

    def write(self, file: BinaryIO | Path) -> None:
        manifest = {
            "source_digest": self.source_digest,
            "properties": self.properties,
            "target": self.plans.target._asdict(),
            "tuned_plans": self.plans.tuned_entries,
            "kernels": {
                name: {key: getattr(binary.metadata, key) for key in _METADATA_FIELDS}
                for name, binary in self.binaries.items()
            },
        }
        with zipfile.ZipFile(file, "w") as archive:  # a ZipInfo has a fixed date, so that builds are reproducible
            archive.writestr(zipfile.ZipInfo(_MANIFEST_NAME), json.dumps(manifest, indent=1))
            for name, binary in self.binaries.items():
                archive.writestr(zipfile.ZipInfo(name), binary.asm["cubin"])

    @classmethod
    def read(cls, path: Path) -> "KernelBundle":
        """Read the file at `path`, and check every member's CRC. Raises OSError, or ValueError if it is damaged."""
        try:
            with zipfile.ZipFile(path) as archive:
                manifest = json.loads(archive.read(_MANIFEST_NAME))
                binaries = {
                    name: Binary(name, SimpleNamespace(**metadata), {"cubin": archive.read(name)})
                    for name, metadata in manifest["kernels"].items()
                }
            plans = PlanSource(Target(**manifest["target"]), manifest["tuned_plans"])
            return cls(plans, manifest["properties"], manifest["source_digest"], binaries)
        except (zipfile.BadZipFile, EOFError, KeyError, TypeError, NotImplementedError, RuntimeError) as error:
            raise ValueError(str(error)) from error


_BUNDLE: ContextVar[KernelBundle | None] = ContextVar("kernel_bundle", default=None)
get_current_bundle = _BUNDLE.get


@contextmanager
def use_bundle(bundle: KernelBundle) -> Iterator[None]:
    """Inside the block, select plans as `bundle` did, and take every kernel from it. Nothing is compiled."""
    with set_variable(_BUNDLE, bundle), use_plan_source(bundle.plans):
        yield
