"""What a step would launch and move on CUDA, counted on the meta device, and how long a V100 might take over it.

Each operator is one launch that reads its inputs and writes its outputs once. So is each Triton kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from harness import muon
from harness.optimizer import Schedule
from models import Fields

# A V100, as assumed: a kernel takes its FLOPs or its bytes, whichever is slower, and a step its kernels or launches.
FP16_RATE, FP32_RATE, BANDWIDTH = 65e12, 13e12, 750e9  # per second
KERNEL_SECONDS, LAUNCH_SECONDS = 3e-6, 33e-6  # added to each kernel on the device; the host's cost of launching it
SORT_PASSES = 15  # torch's sort and topk take as long as this many passes over their operands

IN_HALF = {"linear", "matmul", "bmm", "addmm", "baddbmm", "einsum", "scaled_dot_product_attention"}
IN_FP32 = {"layer_norm", "group_norm", "cross_entropy", "cosine_similarity", "normalize", "norm", "kl_div", "mse_loss"}
IN_FP32 |= {"pow", "__pow__", "square", "exp", "log", "rsqrt", "logsumexp"}
TO_FP32 = {"sum", "cumsum", "softmax", "log_softmax"}  # these read fp16 as it is
FREE = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "_unsafe_view"}
WRITES = {"zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "new_zeros", "new_ones", "new_full"}
WRITES |= {"fill_", "zero_", "copy_", "uniform_", "exponential_"}  # none of them reads its first argument
GATHERS = {"index", "index_select", "gather"}  # read no more than they write


class AsOnCuda(TorchFunctionMode):
    """CUDA's fused attention and dropout and, while it is switched on, its autocast. The meta device has none."""

    def __torch_function__(self, func: Callable, _: object, args: tuple = (), kwargs: Fields | None = None) -> object:
        name, kwargs = func.__name__, kwargs or {}
        if torch.is_autocast_enabled("cuda") and (name in IN_HALF or name in IN_FP32):
            dtype = torch.float16 if name in IN_HALF else torch.float32
            args = tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, args)
        if name in TO_FP32 and args[0].dtype == torch.float16:
            kwargs = {**kwargs, "dtype": torch.float32}
        if name == "scaled_dot_product_attention":
            return torch.ops.aten._scaled_dot_product_efficient_attention(*args[:3], None, True)[0]
        if name == "dropout" and kwargs["training"] and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return func(*args, **kwargs)


def size(x: object) -> int:
    """Bytes of all tensors in x. An expanded axis counts once."""
    tensors = (leaf for leaf in tree_leaves(x) if isinstance(leaf, Tensor) and leaf.is_meta)
    return sum(t.itemsize * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step) for t in tensors)


def operations(name: str, args: tuple, out: Tensor) -> int:
    """Of products and of the Triton kernels, which take about 10 to find a distance or to compare one."""
    if name in ("baddbmm_", "addmm_"):
        return 2 * out.numel() * args[1].shape[-1]
    if name in ("_fps", "_knn", "_smallest"):
        candidates = args[0].shape[2] if name == "_smallest" else args[0 if name == "_fps" else 1].shape[1]
        return 10 * out.numel() * candidates
    return 0


@dataclass
class Traffic(TorchDispatchMode):
    launches: int = 0
    bytes: int = 0
    kernel_seconds: float = 0  # on a V100, estimated

    def __post_init__(self) -> None:
        super().__init__()

    def __torch_dispatch__(self, func: torch._ops.OpOverload, _: object, args: tuple = (), kwargs=None) -> object:  # type: ignore[no-untyped-def]
        name = func.overloadpacket.__name__
        if name == "_fused_sgd_":  # which the meta device lacks; it updates weights and momenta
            self.add(size(args) + size((args[0], args[2])))
            return None
        out = func(*args, **(kwargs or {}))
        if func.is_view or name in FREE or not size((args, out)):
            return out
        first = 0 if name in WRITES else min(size(args[0]), size(out)) if name in GATHERS else size(args[:1])
        written = size(args[0] if out is None else out)
        formula = flop_registry.get(func.overloadpacket)
        flops = formula(*args, **(kwargs or {}), out_val=out) if formula else operations(name, args, out)
        rate = FP16_RATE if flops and args[0].dtype == torch.float16 else FP32_RATE
        passes = SORT_PASSES if name in ("sort", "argsort", "topk") else 1
        self.add(first + size(args[1:]) + written, flops / rate, passes)
        return out

    def add(self, moved: int, arithmetic_seconds: float = 0, passes: int = 1) -> None:
        self.launches += 1
        self.bytes += moved
        self.kernel_seconds += max(arithmetic_seconds, passes * moved / BANDWIDTH) + KERNEL_SECONDS

    def seconds(self, cuda_graphs: bool = False) -> float:
        return self.kernel_seconds if cuda_graphs else max(self.kernel_seconds, self.launches * LAUNCH_SECONDS)


def count(
    forward: Callable[[], Tensor],
    parameters: Iterable[nn.Parameter] = (),
    schedule: Schedule | None = None,
    half: bool = True,
) -> Traffic:
    """A forward pass on meta tensors and, given a `schedule`, the backward pass of its loss and the optimiser."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if schedule and schedule.optimizer == "muon":
        matrices = [parameter for parameter in trained if muon.suits(parameter, schedule.muon_limit)]
        optimizer = muon.Muon([{"params": matrices, "muon": True}], 1, torch.float16)
        optimizer.state.update({p: {"momentum": torch.empty_like(p), "step": p.new_empty(())} for p in matrices})
    with Traffic() as traffic, torch.set_grad_enabled(schedule is not None):
        with AsOnCuda(), torch.autocast("cuda", enabled=False):  # which puts the switch back afterwards
            torch.set_autocast_enabled("cuda", half)  # the context itself wants a GPU for that
            loss = forward()
        if schedule:
            gradients = torch.autograd.grad(loss, trained, allow_unused=True)
            traffic.add((5 if schedule.clip else 2) * size(gradients))  # unscaling takes 2 passes, and clipping 3
            for parameter, gradient in zip(trained, gradients, strict=True):
                parameter.grad = gradient
            if schedule.optimizer == "muon":
                optimizer.step()  # which uses up the matrices' gradients
            traffic.add(7 * size([parameter.grad for parameter in trained]))  # AdamW reads 4 such sets and writes 3
    return traffic
