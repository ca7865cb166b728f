import os
import pickle
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import spq_runtime as spq
from spq_runtime.data import loading


@pytest.mark.parametrize("image_count, free_bytes, workers", [(255, 2**30, 0), (256, 2**30, 2), (256, 2**18, 0)])
def test_worker_count_follows_workload_and_preserves_output(
    model, tmp_path, monkeypatch, image_count, free_bytes, workers
):
    paths = [tmp_path / f"{index}.bmp" for index in range(5)]
    for path, pixels in zip(paths, np.random.default_rng(0).integers(0, 256, (5, 9, 9, 3), np.uint8), strict=True):
        Image.fromarray(pixels).save(path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(8))
    monkeypatch.setattr(loading.shutil, "disk_usage", lambda path: SimpleNamespace(free=free_bytes))
    state = torch.get_rng_state()
    with mock.patch.object(loading, "DataLoader", wraps=loading.DataLoader) as loader:
        images = loading.load_images((paths * 52)[:image_count], model)
    assert loader.call_args.kwargs["num_workers"] == workers
    preprocess = pickle.loads(pickle.dumps(spq.Preprocessor(model)))
    assert torch.equal(images, torch.stack([*map(preprocess, paths)]).repeat(52, 1, 1, 1)[:image_count])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
def test_overlapped_copies_keep_every_batch_in_order():
    from spq_runtime.data.transfers import copy_to_device, copy_to_host

    batches = [torch.full((2**24,), index, dtype=torch.uint8).pin_memory() for index in range(16)]
    results = copy_to_host(batch.float().sort().values for batch in copy_to_device(batches, torch.device("cuda")))
    assert [result.unique().tolist() for result in results] == [[index] for index in range(16)]
