"""Check the results of torch.distributed's collectives, and measure their bandwidth."""

from __future__ import annotations

import os
import time
from typing import Any, Callable

_CHECKED = 4099  # numbers for each rank
_TIMED = {"cuda": 1 << 24, "cpu": 1 << 20}


def own_device(gpu: bool) -> Any:
    import torch

    if not gpu:
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    return device


def check(device: Any) -> None:
    """Run each collective that ZeRO uses, and raise if a number is wrong. All are whole, and so add up exactly."""
    import torch
    from torch import distributed

    rank, size = distributed.get_rank(), distributed.get_world_size()
    shares = [(torch.arange(_CHECKED, device=device) % 7 + other + 1).float() for other in range(size)]
    summed, sent, gathered = shares[rank].clone(), shares[rank].clone(), [torch.zeros_like(share) for share in shares]
    distributed.all_reduce(summed)
    distributed.broadcast(sent, size - 1)
    distributed.all_gather(gathered, shares[rank])
    results = {
        "all_reduce": (summed, sum(shares)),
        "broadcast": (sent, shares[-1]),
        "all_gather": (torch.cat(gathered), torch.cat(shares)),
    }
    if device.type == "cuda":  # gloo has none
        scattered = torch.zeros_like(summed)
        distributed.reduce_scatter(scattered, shares)
        results["reduce_scatter"] = (scattered, shares[rank] * size)
    for name, (found, wanted) in results.items():
        if not torch.equal(found, wanted):
            raise RuntimeError(f"{name} gave rank {rank} wrong numbers")


def bandwidth(device: Any) -> float:
    """Return the bytes per second that each link carries in an all_reduce. NCCL's tests call that the bus bandwidth."""
    import torch
    from torch import distributed

    size = distributed.get_world_size()
    numbers = torch.zeros(_TIMED[device.type], device=device)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        distributed.all_reduce(numbers)
        numbers[0].item()
        times.append(time.perf_counter() - start)
    return float(numbers.numel() * numbers.element_size() * 2 * (size - 1) / size / min(times))


def part() -> None:
    """Wait for all ranks, as one that exits breaks the others' connections."""
    from torch import distributed

    distributed.barrier()


def order_gathers() -> None:
    """Make gloo's gathers behave as NCCL's do: in order, and unseen by autograd. ZeRO-3 relies on that."""
    import torch

    def in_order(gather: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*arguments: Any, **options: Any) -> Any:
            with torch.no_grad():
                handle = gather(*arguments, **options)
                if handle:
                    handle.wait()
            return handle

        return wrapped

    for name in ("all_gather", "all_gather_into_tensor"):
        if hasattr(torch.distributed, name):
            setattr(torch.distributed, name, in_order(getattr(torch.distributed, name)))
