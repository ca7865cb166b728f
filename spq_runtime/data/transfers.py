"""Host-device copies that overlap with GPU computation."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


def copy_to_device(batches: Iterable[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Yield each batch on `device`. A pinned batch is copied on a separate CUDA stream while the previous one runs."""
    if device.type != "cuda":
        yield from (batch.to(device) for batch in batches)
        return
    copy_stream = torch.cuda.Stream(device)
    for batch in batches:
        with torch.cuda.stream(copy_stream):
            device_batch = batch.to(device, non_blocking=True)
        current_stream = torch.cuda.current_stream(device)
        current_stream.wait_stream(copy_stream)
        device_batch.record_stream(current_stream)
        yield device_batch


def copy_to_host(results: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield each result on the CPU. The next batch is launched before the previous result is synchronized."""
    pending: list[tuple[Tensor, torch.cuda.Event]] = []

    def pop_oldest() -> Tensor:
        pin_memory, copy_event = pending.pop(0)
        copy_event.synchronize()
        return pin_memory.clone()  # releases the pinned memory, which is limited

    for result in results:
        if not result.is_cuda:
            yield result.cpu()
            continue
        pending.append((result.to("cpu", non_blocking=True), torch.cuda.current_stream(result.device).record_event()))
        if len(pending) > 1:
            yield pop_oldest()
    if pending:
        yield pop_oldest()
