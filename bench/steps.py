"""Four training steps at paper size, in our form and in the authors', side by side."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import classifier
import corruptions
import dvae
import finetune
import fps_knn
import models
import point_dae
import point_rae
import pretrain
from bench import literal, traffic
from bench.stages import peak_bytes
from harness.graphs import TRIALS, Graphs
from harness.hardware import Hardware, clock
from harness.optimizer import Schedule, Stepper
from harness.stage import Start

Loss = Callable[[Tensor], Tensor]


class Case(NamedTuple):
    model: nn.Module
    ours: Loss
    baseline: Loss
    stored_points: int
    batch_size: int  # the paper's
    clip: float = 0


def dae_transformer(device: torch.device) -> Case:
    setup = pretrain.configure(mask_ratio=(0.65,))  # the middle of its range: 41 of 64
    model, config = pretrain.build(setup).to(device), setup.of(pretrain.DAE)
    assert isinstance(model, point_dae.TransformerDAE)

    def baseline(clouds: Tensor) -> Tensor:
        clean = corruptions.resample(clouds, 1024)
        split = models.random_split(clean[:, :64], config.mask_ratio)
        return literal.dae_transformer(model, clean, corruptions.corrupt(clean, "affine"), split)

    return Case(model, lambda x: pretrain.forward(model, x).losses["loss"], baseline, 8192, 128)


def dae_dgcnn(device: torch.device) -> Case:
    model: Any = pretrain.build(pretrain.configure(encoder="dgcnn")).to(device)
    config = model.config

    def baseline(clouds: Tensor) -> Tensor:
        feature = literal.dgcnn(model.encoder, corruptions.corrupt(clouds, config.corruption, count=1024))
        return fps_knn.chamfer(model.decoder(feature), corruptions.resample(clouds, 1024)).mean()

    return Case(model, lambda clouds: model(clouds).losses["loss"], baseline, 8192, 128)


def rae(device: torch.device) -> Case:
    teacher = dvae.untrained("paper").model.to(device)
    model = pretrain.build(pretrain.configure(method="rae")).to(device)
    assert isinstance(model, point_rae.PointRAE)

    def ours(clouds: Tensor) -> Tensor:
        clouds = corruptions.augment(clouds, "scale+translate")
        return pretrain.forward(model, clouds, teacher).losses["loss"]

    def baseline(clouds: Tensor) -> Tensor:
        points = corruptions.augment(corruptions.resample(clouds, 1024), "scale+translate")
        return literal.rae(
            model, points, partial(literal.tokenize, teacher), models.random_split(points[:, :64], (0.8,))
        )

    return Case(model, ours, baseline, 8192, 128)


def rae_finetune(device: torch.device) -> Case:
    model = finetune.build(finetune.configure(Start.of("paper", recipe="rae"), "pb_t50_rs"), 15).to(device)

    def loss(logits_of: Loss, clouds: Tensor) -> Tensor:
        logits = logits_of(corruptions.augment(corruptions.rsmix(clouds)[0], "rotate_y"))
        return classifier.cross_entropy(logits, torch.arange(len(clouds), device=device) % 15, 0.2).mean()

    return Case(model, partial(loss, model), partial(loss, partial(literal.rae_classifier, model)), 2048, 32, 10)


CASES = {case.__name__: case for case in (dae_transformer, dae_dgcnn, rae, rae_finetune)}


def activation_bytes(model: torch.nn.Module, forward: Callable[[], object]) -> int:
    """What a forward pass saves for backward, apart from the weights."""
    saved: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor = tensor.detach()  # held, so no address is used twice
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(tensor.untyped_storage().nbytes() for address, tensor in saved.items() if address not in weights)


def work(model: nn.Module, loss: Loss, clouds: Tensor) -> tuple[float, float]:
    """Per cloud, in fp32: GFLOP forward and backward, and the MB of activations saved for backward."""

    def in_place_product(
        _: object, a: torch.Size, b: torch.Size, **__: object
    ) -> int:  # the counter knows only the plain baddbmm
        return 2 * a[0] * a[1] * a[2] * b[2]

    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten.baddbmm_: in_place_product})
    with counter, sdpa_kernel(SDPBackend.MATH):  # nor does it know the CPU's fused attention
        loss(clouds).backward()
    model.zero_grad()
    activations = activation_bytes(model, partial(loss, clouds))
    return counter.get_total_flops() / 1e9 / len(clouds), activations / 1e6 / len(clouds)


def count(name: str, with_muon: bool = False) -> dict[str, float]:
    """A step on the CUDA path at the paper's batch: ours in fp16, and the baseline in fp32."""
    with torch.device("meta") as meta:
        case = CASES[name](meta)
        clouds = torch.empty(case.batch_size, case.stored_points, 3)
    weights, schedule = list(case.model.parameters()), Schedule(clip=case.clip)
    ours = traffic.count(partial(case.ours, clouds), weights, schedule)
    baseline = traffic.count(partial(case.baseline, clouds), weights, schedule, half=False)
    figures: dict[str, float] = {}
    for side, counted in ("", ours), ("baseline_", baseline):
        figures[f"{side}launches"] = counted.launches
        figures[f"{side}megabytes"] = counted.bytes / 1e6 / len(clouds)
        figures[f"{side}v100_seconds"] = counted.seconds()
    if with_muon:
        muon = traffic.count(partial(case.ours, clouds), weights, replace(schedule, optimizer="muon"))
        figures["v100_muon_share"] = muon.seconds() / ours.seconds() - 1
        figures["v100_replayed_muon_share"] = muon.seconds(cuda_graphs=True) / ours.seconds(cuda_graphs=True) - 1
    return figures


def as_losses(loss: Loss, clouds: Tensor) -> dict[str, Tensor]:
    return {"loss": loss(clouds)}


def measure(case: Case, hardware: Hardware, batch_size: int, repeats: int, with_muon: bool) -> dict[str, float]:
    """--compile and --cuda-graphs apply to our sides alone. Peak memory is that of an eager step."""
    device, schedule = hardware.device, Schedule(lr=1e-5, clip=case.clip)
    clouds = torch.rand(batch_size, case.stored_points, 3, device=device) * 2 - 1
    sides = {
        "baseline": (case.baseline, Stepper(case.model, schedule, Hardware(str(device), "fp32"))),
        "fp32": (
            case.ours,
            Stepper(case.model, schedule, Hardware(str(device), "fp32", hardware.compile, hardware.cuda_graphs)),
        ),
        "ours": (case.ours, Stepper(case.model, schedule, hardware)),
    }
    if with_muon:
        sides["muon"] = case.ours, Stepper(case.model, replace(schedule, optimizer="muon"), hardware)
    torch.compiler.reset()
    steps, peaks = [], {}
    for name, (loss, stepper) in sides.items():
        eager = partial(stepper, partial(as_losses, loss), clouds)
        eager()
        peaks[f"{name}_peak_gb"] = peak_bytes(eager, device) / 1e9
        losses = partial(as_losses, torch.compile(loss) if stepper.hardware.compile else loss)
        steps.append(partial(Graphs(stepper).step, name, losses, clouds))
    warm_up = TRIALS if hardware.compile or hardware.cuda_graphs else 0
    rounds = [[clock(step, device) for step in steps] for _ in range(warm_up + repeats)]
    baseline, fp32, ours, *muon = map(statistics.median, zip(*rounds[warm_up:], strict=True))
    (gflop, mb), (baseline_gflop, baseline_mb) = (work(case.model, f, clouds[:16]) for f in (case.ours, case.baseline))
    figures = {"speedup": baseline / ours, "speedup_fp32": baseline / fp32, "gflop": gflop}
    figures |= {"baseline_gflop": baseline_gflop, "activation_mb": mb, "baseline_activation_mb": baseline_mb}
    figures |= {"seconds": ours, "baseline_seconds": baseline, "batch_size": batch_size}
    if muon:  # its cost does not grow with the batch, as the rest of the step does
        figures["muon_share"] = (muon[0] - ours) / (ours * case.batch_size / batch_size)
    return figures | peaks
