"""Make a GPU report's tuning winners that GPU's default plans. No GPU is needed.

python -m bench.speed.measured_plans bench/results/<gpu>.json
"""

import json
import sys
from pathlib import Path

import typer

from bench.report.pages import Json
from spq_kernels.plans.cache import get_measured_path
from spq_kernels.plans.targets import Target


def collect_winners(stages: Json) -> dict[str, Json]:
    """Return the `winners` (`target`, cache `file` and `entries`) of each tune stage that passed, by stage name."""
    results = {name: stage["result"] for name, stage in stages.items() if stage["status"] == "passed"}
    return {name: result["winners"] for name, result in results.items() if "winners" in result}


def write_measured_plans(stages: Json) -> Path | None:
    """Add the winners to their GPU's plan file. Return its path, or None if there are no winners."""
    if not (all_winners := list(collect_winners(stages).values())):
        return None
    path = get_measured_path(Target(**all_winners[0]["target"]))
    entries = json.loads(path.read_text()) if path.exists() else {}
    for winners in reversed(all_winners):  # where models share a problem, the earlier stage's winner is kept
        entries |= winners["entries"]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(entries, indent=0, sort_keys=True) + "\n")
    return path


def main(results_file: Path) -> None:
    """Write the tuning winners in a GPU report's RESULTS_FILE to plans/measured/."""
    results = json.loads(results_file.read_text())
    if results["gpu"].startswith("CPU"):
        sys.exit(f"{results_file} is from a dry run, so its winners were not timed on a GPU")
    if not (path := write_measured_plans(results["stages"])):
        sys.exit(f"{results_file} has no tune stage that passed")
    print(path)


if __name__ == "__main__":
    typer.run(main)
