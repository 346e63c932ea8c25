"""The device that a stage runs on, and its precision."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import platform
import re
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from fps_knn import InputError
from harness import replicas

OLDEST_DRIVER = 525  # for torch 2.10.0, whose wheel on PyPI is the last to run on a V100 or on a driver before 580


def refuse_unusable_card(device: str) -> None:
    """Stop if torch cannot use this machine's NVIDIA card, where it would otherwise train on the CPU for months."""
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability(device)
        built_for = [
            int(number) for number in re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
        ]
        if 10 * major + minor >= min(built_for, default=0):
            return
        card = torch.cuda.get_device_name(device)
    elif os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return
    else:
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True)
        if "version mismatch" in answer.stdout + answer.stderr:
            raise InputError("the NVIDIA driver and its libraries differ in version; reboot, or give --device cpu")
        listed = re.match(r"(.+), (\d+)\.", answer.stdout)
        if answer.returncode or not listed:
            return
        card, driver = listed.groups()
        if int(driver) < OLDEST_DRIVER:
            raise InputError(f"the {card} has driver {driver}; install {OLDEST_DRIVER} or later, or give --device cpu")
    raise InputError(
        f"torch {torch.__version__} cannot use the {card}. In the clone: rm -r .venv && bash run_all.sh --prepare --gpu"
        "; or in a new environment of your own, first: pip install torch==2.10.0. For the CPU, give --device cpu"
    )


def cpu_has_bf16() -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and "avx512_bf16" in description.read_text()


def now(device: torch.device) -> float:
    """The time, once the device has caught up."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def clock(function: Callable[[], object], device: torch.device) -> float:
    """Seconds that one call takes, the device's work included."""
    start = now(device)
    function()
    return now(device) - start


class Hardware:
    """A device and a precision: bf16 where it is native, fp16 on older GPUs such as the V100, else fp32."""

    def __init__(
        self, device: str = "auto", precision: str = "auto", compile: bool = False, cuda_graphs: bool = False
    ) -> None:
        self.compile, self.cuda_graphs = compile, cuda_graphs  # how the trainer takes its steps
        present = ["cpu"]
        if torch.cuda.is_available():
            present += ["cuda", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
        if device != "cpu":
            refuse_unusable_card(device if device in present else "cuda")
        if device == "auto":
            device = "cuda" if "cuda" in present else "cpu"
        if device not in present:
            raise InputError(f"--device {device} is not available; this machine has {', '.join(present)}")
        self.device = replicas.join(torch.device(device))
        if precision == "auto" and self.device.type == "cuda":
            precision = "bf16" if torch.cuda.get_device_capability(self.device)[0] >= 8 else "fp16"
        elif precision == "auto":
            precision = "bf16" if cpu_has_bf16() else "fp32"
        self.precision = precision
        if self.device.type == "cpu" and platform.libc_ver()[0] == "glibc":
            # glibc would return each large tensor's memory to the system, and fault it in again in the next step.
            mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
            mallopt(mmap_max, 0)
            mallopt(trim_threshold, -1)  # never

    def autocast(self, enabled: bool = True, cache: bool = True) -> contextlib.AbstractContextManager:
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        return torch.autocast(self.device.type, dtype, enabled and self.precision != "fp32", cache)

    def describe(self) -> dict[str, str]:
        cpu = f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else cpu
        return {
            "device": name if replicas.COUNT == 1 else f"{replicas.COUNT} × {name}",
            "precision": self.precision,
            "torch": str(torch.__version__),
        }

    def hold(self, data: Tensor) -> Tensor:
        """Move a data set to the GPU if that leaves most of the memory for training."""
        if self.device.type != "cuda":
            return data
        gc.collect()  # what an earlier stage in this process left counts as free
        torch.cuda.empty_cache()
        return data.to(self.device) if data.nbytes < 0.4 * torch.cuda.mem_get_info(self.device)[0] else data

    def take(self, data: Tensor, index: Tensor) -> Tensor:
        return data[index.to(data.device)].to(self.device)

    @torch.no_grad()
    def infer(
        self, function: Callable[..., Tensor], data: Tensor | tuple[Tensor, ...], batch_size: int, exact: bool = True
    ) -> Tensor:
        """`function` over the rows of one tensor or of several, in fp32 if `exact`; the result is on the CPU."""
        batches = zip(*(x.split(batch_size) for x in (data if isinstance(data, tuple) else [data])), strict=True)
        with self.autocast(not exact):
            return torch.cat([function(*(x.to(self.device) for x in batch)).float().cpu() for batch in batches])
