"""Run code when an optional library is imported, without importing it."""

import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class _CallbackFinder(MetaPathFinder):
    def __init__(self, module_name: str, callback: Callable[[], object]) -> None:
        self.module_name, self.callback = module_name, callback

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target) if name == self.module_name else None
        if spec is not None:
            execute_module = spec.loader.exec_module  # each source file has a loader of its own

            def execute_and_notify(module: Any) -> None:
                execute_module(module)
                self.callback()

            spec.loader.exec_module = execute_and_notify
        return spec


def call_after_import(module_name: str, callback: Callable[[], object]) -> None:
    """Call `callback` once the module `module_name` has been imported, which may be now."""
    if module_name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _CallbackFinder(module_name, callback))
