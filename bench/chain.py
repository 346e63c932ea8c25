"""The hours of run_all.sh's classification chain on a V100, estimated from counts of each stage's own step."""

from __future__ import annotations

import contextlib
import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bench import stages, traffic
from bench.stages import Job
from classifier import Classifier
from harness.hardware import Hardware
from harness.optimizer import Losses
from harness.trainer import WIDER, Trainer
from loaders import episodes

ASSUMPTIONS = f"""\
V100 hours, eager / with --cuda-graphs. This is an estimate from counted operators, and no measurement. A kernel takes
{1e6 * traffic.KERNEL_SECONDS:.0f} µs plus its bytes at {traffic.BANDWIDTH / 1e9:.0f} GB/s or, if that is longer, \
its FLOPs at {traffic.FP16_RATE / 1e12:.0f} TFLOP/s ({traffic.FP32_RATE / 1e12:.0f} in fp32).
An eager step takes at least {1e6 * traffic.LAUNCH_SECONDS:.0f} µs a launch. Loading, SVMs, voting and --compile are \
left out."""


class Runs(NamedTuple):
    times: int
    train: int  # clouds
    test: int = 0


# Each model is scored from its checkpoint and from scratch. OBJ-BG and OBJ-ONLY take the same step as PB-T50-RS, and
# few-shot learning runs on ModelNet40 and OBJ-BG.
FOLDS = [
    Runs(4 * episodes.FOLDS, way * shot, way * episodes.TEST_CLOUDS) for way in episodes.WAYS for shot in episodes.SHOTS
]
SCORED = [
    ("finetune", "modelnet40", [Runs(2, 9843, 2468)]),
    ("finetune", "pb_t50_rs", [Runs(2, 11_416, 2882), Runs(4, 2309, 581)]),
    ("fewshot", "few-shot", FOLDS),
]
CHAIN = [
    (Job("dvae", "shapenet55's training list", {}), [Runs(1, 41_952)]),
    *(
        (Job("pretrain", "shapenet55", flags), [Runs(1, 52_470)])
        for flags in ({"method": "rae"}, {"mask_ratio": (0.65,)}, {"encoder": "dgcnn"})
    ),
    *(
        (Job(stage, name, flags), runs)
        for stage, name, runs in SCORED
        for flags in ({"recipe": "rae"}, {"recipe": "dae"}, {"encoder": "dgcnn"})
    ),
]


class FirstStep(Trainer):
    """Stops a stage at its first step, and keeps that on the meta device, at the recipe's batch size."""

    def step(self, losses: Losses, *batch: object) -> None:
        def full_size(x: Tensor) -> Tensor:
            return x.new_empty((self.schedule.batch_size, *x.shape[1:]) if x.ndim else (), device="meta")

        self.losses, self.batch = losses, [full_size(x) if isinstance(x, Tensor) else x for x in batch]
        raise InterruptedError


def hours(job: Job, all_runs: list[Runs]) -> dict[str, float]:
    """Of training and of the tests between epochs, eagerly and with --cuda-graphs."""
    train, first = stages.training(job), FirstStep(Hardware("cpu"))
    with contextlib.suppress(InterruptedError):
        train(stages.random_set(job.data, 2), first)
    schedule, model = first.schedule, first.model.to("meta")
    if train.keywords.get("teacher"):
        train.keywords["teacher"].to("meta")
    step = traffic.count(lambda: first.losses(*first.batch)["loss"], model.parameters(), schedule)
    steps = schedule.epochs * sum(runs.times * (runs.train // schedule.batch_size) for runs in all_runs)

    test, tested = traffic.Traffic(), sum(runs.times * runs.test for runs in all_runs)
    wide = WIDER * schedule.batch_size
    if tested:
        assert isinstance(model, Classifier)
        clouds = torch.empty(wide, train.args[0].sizes.points, 3, device="meta")
        test = traffic.count(partial(model.eval(), clouds, None, *model.group(clouds)))
    tests = math.ceil(schedule.epochs / schedule.evaluate_every) * tested / wide
    return {
        name: (steps * step.seconds(replayed) + tests * test.seconds(replayed)) / 3600
        for name, replayed in (("eager", False), ("cuda_graphs", True))
    }


def estimate(preset: str) -> dict[str, dict[str, float]]:
    rows = {f"{job.command} on {job.data}": hours(job._replace(preset=preset), runs) for job, runs in CHAIN}
    return {**rows, "all": {name: sum(row[name] for row in rows.values()) for name in ("eager", "cuda_graphs")}}
