"""The entry point of the `spq` command.

`import spq_runtime` imports torch unless this module is loaded, so that `spq --help` does not wait for torch.
"""

from spq_runtime.cli import main

__all__ = ["main"]
