"""Muon (Jordan et al., 2024): momentum whose update to a matrix is made orthogonal, with AdamW for all else.

It equals `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`, which loops over the matrices, needs bf16, and cannot
skip a bad step without waiting for the device. Here matrices of one shape are treated as one batch.
"""

from __future__ import annotations

from collections import Counter
from functools import cache, partial

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from models import Fields

MOMENTUM, STEPS = 0.95, 5
A, B, C = 3.4445, -4.775, 2.0315  # s -> As + Bs³ + Cs⁵, five times, takes every singular value to about 1
P, Q = B / (2 * C), A - B**2 / (4 * C)


def suits(parameter: Tensor, limit: int) -> bool:
    """Hidden layers. Thin ones, from and to xyz, gain nothing. The cost grows with the cube of the shorter side."""
    return parameter.ndim == 2 and 16 <= min(parameter.shape) <= limit and max(parameter.shape) <= 2048


@cache
def identity(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.eye(size, dtype=dtype, device=device)


def orthogonalise(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz iterations on matrices (count, m, n), m ≤ n: X <- ZX, where Z = A + BR + CR² and R = XXᵀ.

    With the square completed, Z = C(R + P)² + Q, an iteration is three products and nothing else.
    R becomes ZRZ. So for wide matrices the factors Z are multiplied up, and applied to X only once, in fp32 alone.
    """
    norm = x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x, one = torch.div(x, norm, out=x.new_empty(x.shape, dtype=dtype)), identity(x.shape[1], dtype, x.device)

    def factor(shifted: Tensor) -> Tensor:
        return torch.baddbmm(one, shifted, shifted, beta=Q, alpha=C)

    if dtype != torch.float32 or x.shape[2] <= 1.5 * x.shape[1]:
        for _ in range(STEPS):
            x = factor(torch.baddbmm(one, x, x.mT, beta=P)) @ x
        return x
    gram = x @ x.mT
    product = z = factor(gram.add(one, alpha=P))
    for _ in range(STEPS - 1):
        gram = z @ gram @ z
        z = factor(gram.add(one, alpha=P))
        product = z @ product
    return product @ x


class Muon(torch.optim.AdamW):
    """Groups with `"muon": True` take Muon's step. As with fused AdamW, a GradScaler leaves the skipping to it."""

    def __init__(self, groups: list[Fields], lr: float, dtype: torch.dtype) -> None:
        super().__init__(groups, lr, fused=True)
        self.dtype = dtype  # of the iterations

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group.get("muon"):
                self.step_matrices(
                    [p for p in group["params"] if p.grad is not None], group["lr"], group["weight_decay"]
                )
        super().step()

    def step_matrices(self, parameters: list[Tensor], lr: float, weight_decay: float) -> None:
        """Torch's fused SGD makes each pass over the matrices one launch, and does nothing if `found_inf` is set."""
        if not parameters:
            return
        found_inf, grad_scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        fused = partial(sgd, fused=True, found_inf=found_inf, dampening=0, maximize=False)
        parameters = sorted(parameters, key=lambda parameter: parameter.shape)
        stacks = [parameters[0].new_zeros(n, *shape) for shape, n in Counter(p.shape for p in parameters).items()]
        updates = [update for stack in stacks for update in stack]
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter].update(momentum=torch.zeros_like(parameter), step=parameter.new_zeros(()))
        self.state[parameters[0]]["step"] += 1 if found_inf is None else found_inf == 0  # one counts for all

        # A step from zero at a rate of -1 is Nesterov's update itself.
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        momenta = [self.state[parameter]["momentum"] for parameter in parameters]
        fused(
            updates,
            gradients,
            momenta,
            grad_scale=grad_scale,
            lr=-1.0,
            weight_decay=0,
            momentum=MOMENTUM,
            nesterov=True,
        )

        # Make it orthogonal, and as large as AdamW's updates.
        for stack in stacks:
            wide = stack.mT if stack.shape[1] > stack.shape[2] else stack
            torch.mul(orthogonalise(wide, self.dtype), 0.2 * wide.shape[2] ** 0.5, out=wide)
        fused(parameters, updates, [None] * len(updates), lr=lr, weight_decay=weight_decay, momentum=0, nesterov=False)
        for parameter in parameters:
            parameter.grad = None  # so AdamW passes it over
