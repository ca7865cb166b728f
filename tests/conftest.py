import os
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from spq_kernels.plans import cache
from tests.kernel_runner import MODE

if MODE == "interpreter" and find_spec("triton"):
    # Triton reads TRITON_INTERPRET when a kernel is defined. spq reads it at each call,
    # so tests outside use_kernels get the reference.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        import triton.experimental.gluon  # noqa: F401

        import spq_kernels.gpu  # noqa: F401


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and MODE != "gpu":
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        if "compiled" in item.keywords and MODE == "interpreter":
            item.add_marker(pytest.mark.skip(reason="needs TEST_KERNELS=ptx"))


@pytest.fixture(autouse=True)
def seed_random_generator():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def isolate_plan_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SPQ_CACHE", str(tmp_path_factory.mktemp("cache") / "plans"))
    cache.clear_plan_cache()


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield
