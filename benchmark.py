"""Time whole training steps at paper size, against the authors' formulation (literal.py) in fp32.

python benchmark.py --json benchmark.json

A step is sampling, augmentation, corruption, forward, backward and AdamW, on random clouds. Both sides share the
weights and this project's FPS, patch grouping and Chamfer distance. They take turns, and medians are reported.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import classifier
import cli
import corruptions
import engine
import fps_knn
import literal
import models
import point_dae
import point_rae
import presets
import pretrain
import report
import runs
import tokenizer

Loss = Callable[[Tensor], Tensor]


class Case(NamedTuple):
    model: nn.Module
    ours: Loss
    baseline: Loss
    stored_points: int
    batch_size: int  # the paper's
    clouds_seen: int  # in the paper's whole recipe


def dae_transformer(device: torch.device) -> Case:
    config = point_dae.Config(mask_ratio=(0.65,))  # the middle of its range: 41 of 64
    model = pretrain.build("dae", models.PAPER_ENCODERS["transformer"], config).to(device)

    def baseline(clouds: Tensor) -> Tensor:
        clean = corruptions.resample(clouds, 1024)
        split = models.random_split(clean[:, :64], config.mask_ratio)
        return literal.dae_transformer(model, clean, corruptions.corrupt(clean, "affine"), split)

    return Case(
        model, lambda x: pretrain.forward(model, x, config.corruption).losses["loss"], baseline, 8192, 128, 52470 * 300
    )


def dae_dgcnn(device: torch.device) -> Case:
    config = point_dae.default_config("dgcnn")
    model: Any = pretrain.build("dae", models.PAPER_ENCODERS["dgcnn"], config).to(device)

    def baseline(clouds: Tensor) -> Tensor:
        feature = literal.dgcnn(model.encoder, corruptions.corrupt(clouds, config.corruption, count=1024))
        return fps_knn.chamfer(model.decoder(feature), corruptions.resample(clouds, 1024)).mean()

    return Case(model, lambda clouds: model(clouds).losses["loss"], baseline, 8192, 128, 52470 * 1200)


def rae(device: torch.device) -> Case:
    teacher = tokenizer.Tokenizer(tokenizer.Config()).to(device).eval().requires_grad_(False)
    model = pretrain.build("rae", presets.encoder("paper", "transformer", "rae"), point_rae.Config()).to(device)

    def ours(clouds: Tensor) -> Tensor:
        clouds = corruptions.augment(clouds, "scale+translate")
        return pretrain.forward(model, clouds, "drop_patch", teacher.tokenize).losses["loss"]

    def baseline(clouds: Tensor) -> Tensor:
        points = corruptions.augment(corruptions.resample(clouds, 1024), "scale+translate")
        return literal.rae(
            model, points, partial(literal.tokenize, teacher), models.random_split(points[:, :64], (0.8,))
        )

    return Case(model, ours, baseline, 8192, 128, 52470 * 300)


def rae_finetune(device: torch.device) -> Case:
    encoder = models.build_encoder(presets.encoder("paper", "transformer", "rae"))
    model = classifier.Classifier(encoder, classifier.Config(15, "b")).to(device)

    def loss(logits_of: Loss, clouds: Tensor) -> Tensor:
        logits = logits_of(corruptions.augment(corruptions.rsmix(clouds)[0], "rotate_y"))
        return classifier.cross_entropy(logits, torch.arange(len(clouds), device=device) % 15, 0.2).mean()

    return Case(
        model, partial(loss, model), partial(loss, partial(literal.rae_classifier, model)), 2048, 32, 11416 * 300
    )


CASES = {case.__name__: case for case in (dae_transformer, dae_dgcnn, rae, rae_finetune)}


def work(model: nn.Module, loss: Loss, clouds: Tensor) -> tuple[float, float]:
    """Per cloud, in fp32: GFLOP forward and backward, and the MB of activations saved for backward."""
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def in_place_product(_: Any, a: Any, b: Any, **__: Any) -> int:  # the counter knows only the plain baddbmm
        return 2 * a[0] * a[1] * a[2] * b[2]

    counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten.baddbmm_: in_place_product})
    with counter, sdpa_kernel(SDPBackend.MATH):  # nor does it know the CPU's fused attention
        loss(clouds).backward()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss(clouds)
    model.zero_grad()
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    activations = sum(size for address, size in saved.items() if address not in weights)
    return counter.get_total_flops() / 1e9 / len(clouds), activations / 1e6 / len(clouds)


def measure(case: Case, hardware: engine.Hardware, batch_size: int, repeats: int) -> dict[str, Any]:
    cuda, exact = hardware.device.type == "cuda", engine.Hardware(str(hardware.device), "fp32")
    clouds = torch.rand(batch_size, case.stored_points, 3, device=hardware.device) * 2 - 1
    sides = {"baseline": (case.baseline, exact), "fp32": (case.ours, exact), "ours": (case.ours, hardware)}
    steppers = {name: engine.Stepper(case.model, engine.Schedule(lr=1e-5), where) for name, (_, where) in sides.items()}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    peaks = {}
    for _ in range(repeats + 1):  # the first round warms up
        for name, (loss, _) in sides.items():
            if cuda:
                torch.cuda.synchronize(hardware.device)
                torch.cuda.reset_peak_memory_stats(hardware.device)
            start = time.perf_counter()
            steppers[name](lambda batch, _, loss=loss: {"loss": loss(batch)}, clouds, 0.5)  # type: ignore[misc]
            if cuda:
                torch.cuda.synchronize(hardware.device)
                peaks[f"{name}_peak_gb"] = torch.cuda.max_memory_allocated(hardware.device) / 1e9
            seconds[name].append(time.perf_counter() - start)
    baseline, fp32, ours = (statistics.median(seconds[name][1:]) for name in sides)
    (gflop, mb), (baseline_gflop, baseline_mb) = (work(case.model, f, clouds[:16]) for f in (case.ours, case.baseline))
    figures = {"speedup": baseline / ours, "speedup_fp32": baseline / fp32, "gflop": gflop}
    figures |= {"baseline_gflop": baseline_gflop, "activation_mb": mb, "baseline_activation_mb": baseline_mb}
    figures |= {"seconds": ours, "baseline_seconds": baseline, "batch_size": batch_size}
    return figures | peaks | {"recipe_hours": case.clouds_seen / batch_size * ours / 3600}


@cli.command
def main(argv: cli.Argv = None) -> None:
    flags = cli.parser(__doc__)
    flags.add_argument("--steps", nargs="+", choices=CASES, default=list(CASES), help="which to time")
    flags.add_argument("--batch-size", type=int, help="default: 16 on CPU, the paper's on a GPU")
    flags.add_argument("--repeats", type=int, default=3, help="timed steps of each side")
    flags.add_argument("--json", type=Path, help="also write the figures here")
    cli.add_hardware(flags)
    args = flags.parse_args(argv)
    if args.repeats < 1 or (args.batch_size or 2) < 2:
        raise ValueError("--repeats must be at least 1 and --batch-size at least 2")
    hardware, steps = engine.Hardware(args.device, args.precision), {}
    for name in args.steps:
        torch.manual_seed(0)
        case = CASES[name](hardware.device)
        batch_size = args.batch_size or (case.batch_size if hardware.device.type == "cuda" else 16)
        steps[name] = measure(case, hardware, batch_size, args.repeats)

    columns = {
        "Speed-up": "{speedup:.1f}×",
        "In fp32": "{speedup_fp32:.1f}×",
        "GFLOP per cloud": "{gflop:.1f} / {baseline_gflop:.1f}",
        "Activation MB per cloud": "{activation_mb:.1f} / {baseline_activation_mb:.1f}",
        "Step, s": "{seconds:.3f} / {baseline_seconds:.3f}",
        "Paper recipe, h": "{recipe_hours:.0f}",
    }
    rows = ([name, *(text.format(**figures) for text in columns.values())] for name, figures in steps.items())
    print(", ".join(hardware.describe().values()), "(pairs are ours / the authors' formulation)\n")
    print(report.markdown(["Step", *columns], rows))
    if args.json:
        runs.write_json(args.json, {**hardware.describe(), "steps": steps})


if __name__ == "__main__":
    main()
