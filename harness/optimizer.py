"""One optimiser step: the rate's schedule, autocast, the loss scale, clipping, and AdamW or Muon."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import torch
from torch import Tensor, nn

import models
from fps_knn import InputError
from harness import muon
from harness.hardware import Hardware
from models import Fields

Losses = Callable[..., dict[str, Tensor]]  # a batch's tensors -> "loss", and any other figures for the log


@dataclass(frozen=True)
class Schedule:
    epochs: Annotated[int, "training epochs"] = 300
    batch_size: Annotated[int, "clouds per step"] = 128
    lr: Annotated[float, "peak learning rate"] = 1e-3
    weight_decay: Annotated[float, "decoupled weight decay"] = 0.05
    warmup: int = 10  # epochs; a run shorter than 100 warms up for a thirtieth of its length
    clip: float = 0  # largest gradient norm; 0 for none
    decay: Literal["matrices", "matrices and tokens", "everything"] = "matrices"
    evaluate_every: int = 1  # epochs; the last is always evaluated
    optimizer: Annotated[Literal["adamw", "muon"], "muon orthogonalises the hidden layers' updates"] = "adamw"
    muon_limit: int = 2048  # a matrix with both sides longer than this is left to AdamW
    min_steps: Annotated[int, "fewest steps, unless the epochs are given; an epoch may pass over the data again"] = 0
    layer_decay: float = 1.0  # the rate of each block of a Transformer, as a share of the next one's

    def __post_init__(self) -> None:
        if self.epochs < 1 or self.batch_size < 2:
            raise InputError("training needs at least 1 epoch and, for BatchNorm, a batch of at least 2")

    def learning_rate(self, progress: float) -> float:
        """Linear warm-up, then a cosine over the whole run, both from a floor of 1e-6."""
        warmup = self.warmup / self.epochs if self.epochs >= 100 else 1 / 30
        height = progress / warmup if progress < warmup else (1 + math.cos(math.pi * progress)) / 2
        floor = min(1e-6, self.lr)
        return floor + (self.lr - floor) * height

    def decays(self, name: str, parameter: Tensor) -> bool:
        if self.decay == "everything":
            return True
        return parameter.ndim > 1 and (self.decay == "matrices and tokens" or "token" not in name)


class Group(NamedTuple):
    """How the optimiser treats a parameter."""

    decays: bool
    muon: bool
    share: float  # of the learning rate


def layers_above(name: str, model: nn.Module) -> int:
    """For layer-wise decay: 1 in a Transformer's last block, more below it, and 0 in all that follows it."""
    encoder = getattr(model, "encoder", None)
    if (
        not isinstance(encoder, models.Transformer)
        or not name.startswith("encoder.")
        or name.startswith("encoder.norm")
    ):
        return 0
    if name.startswith("encoder.stack.blocks."):
        return encoder.config.depth - int(name.split(".")[3])
    return encoder.config.depth + 1


class Stepper:
    """Takes steps. One whose gradient is not finite is skipped, on the device, with no wait for the host."""

    def __init__(self, model: nn.Module, schedule: Schedule, hardware: Hardware) -> None:
        self.model, self.schedule, self.hardware = model, schedule, hardware
        groups: dict[Group, list[nn.Parameter]] = defaultdict(list)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                orthogonal = schedule.optimizer == "muon" and muon.suits(parameter, schedule.muon_limit)
                share = schedule.layer_decay ** layers_above(name, model)
                groups[Group(schedule.decays(name, parameter), orthogonal, share)].append(parameter)
        self.parameters = [parameter for members in groups.values() for parameter in members]
        self.shares = [group.share for group in groups]
        exact = torch.float32 if hardware.device.type == "cuda" else torch.float64  # CUDA's AdamW takes no other
        self.rates = torch.zeros(len(groups), dtype=exact, device=hardware.device)

        options = [
            {"params": members, "weight_decay": schedule.weight_decay if group.decays else 0.0, "muon": group.muon}
            for group, members in groups.items()
        ]
        self.optimizer: torch.optim.AdamW
        if schedule.optimizer == "muon":  # a CPU only imitates fp16, slowly
            half = {"bf16": torch.bfloat16, "fp16": torch.float16 if hardware.device.type == "cuda" else torch.float32}
            self.optimizer = muon.Muon(options, schedule.lr, half.get(hardware.precision, torch.float32))
        else:
            self.optimizer = torch.optim.AdamW(options, schedule.lr, fused=True)

        # Only fp16 needs its loss scaled, but the scaler is also what skips a bad step.
        unscaled: Fields = {"init_scale": 1.0, "growth_interval": 2**30, "backoff_factor": 1 - 1e-9}
        self.scaler = torch.amp.GradScaler(hardware.device.type, **({} if hardware.precision == "fp16" else unscaled))
        self.first_scale = self.scaler.state_dict()

    def set_rate(self, progress: float) -> None:
        for i, (group, share) in enumerate(zip(self.optimizer.param_groups, self.shares, strict=True)):
            rate = share * self.schedule.learning_rate(progress)
            group["lr"] = self.rates[i].fill_(rate) if self.hardware.cuda_graphs else rate  # a graph freezes a float

    def __call__(self, losses: Losses, *batch: object) -> dict[str, Tensor]:
        with self.hardware.autocast():
            values = losses(*batch)
        self.scaler.scale(values["loss"]).backward()
        if self.schedule.clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.parameters, self.schedule.clip, foreach=True)
        for group in self.optimizer.param_groups:  # fused AdamW always is capturable, but wants this set only then
            group["capturable"] = self.rates.is_cuda and torch.cuda.is_current_stream_capturing()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return {name: value.detach() for name, value in values.items()}

    def abandon_step(self, scale: Fields) -> None:
        """Clear whatever a step that stopped half-way has left, and go back to this state of the scaler."""
        self.optimizer.zero_grad()
        for name in "grad_scale", "found_inf":  # lent by the scaler for one step
            vars(self.optimizer).pop(name, None)
        self.scaler.scale(self.rates)  # it makes its tensors at its first use
        self.scaler.update(scale["scale"])  # which forgets that the gradients were unscaled
        self.scaler.load_state_dict(scale)

    def start_again(self) -> None:
        """As a new stepper, but in the same tensors."""
        self.abandon_step(self.first_scale)
        for state in self.optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()

    def applied(self) -> int:
        """How many steps were not skipped. This waits for the device."""
        counts = [state["step"] for state in self.optimizer.state.values() if "step" in state]
        return int(torch.stack(counts).max()) if counts else 0

    def state(self) -> Fields:
        parts = {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}
        return {**parts, "precision": self.hardware.precision}

    def restore(self, state: Fields) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        if state["precision"] == self.hardware.precision:
            self.scaler.load_state_dict(state["scaler"])
