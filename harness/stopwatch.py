"""How long a stage would take, from a few steps and an evaluation of its own `train` on a sample of the data."""

from __future__ import annotations

import contextlib
import io
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from harness.hardware import Hardware, now
from harness.trainer import Epoch, Trainer
from loaders import data

WARM_UP = 2  # steps that are not timed, while kernels are built and the allocator grows
Work = Callable[[data.Dataset, Trainer], object]


class Stopwatch(Trainer):
    """Stands in for the trainer. It yields two short epochs, and times the second."""

    def __init__(self, hardware: Hardware, repeats: int = 3) -> None:
        super().__init__(hardware)
        self.repeats = repeats
        self.size = 0  # samples that the stage would train on; 0 if it has no loop
        self.per_cloud = self.evaluation = self.ended = 0.0

    def epochs(self, size: int) -> Iterator[Epoch]:
        device, self.size, self.progress = self.hardware.device, size, 0.5
        index = torch.arange(min(size, self.schedule.batch_size), device=device)

        def batches(count: int) -> Iterator[Tensor]:
            self.model.train()
            seconds = []
            for _ in range(count):
                start = now(device)
                yield index
                seconds.append(now(device) - start)
            self.model.eval()
            self.per_cloud, self.ended = statistics.median(seconds) / len(index), now(device)

        for count in WARM_UP, self.repeats:
            self.log = [{}]
            yield Epoch(1, False, True, batches(count), self.log[0])
            self.evaluation = now(device) - self.ended
        self.ended = now(device)


def sample(dataset: data.Dataset, count: int) -> data.Dataset:
    """Up to `count` clouds of each split."""
    train = torch.arange(min(count, dataset.train_size))
    test = dataset.train_size + torch.arange(min(count, dataset.test_size))
    few = dataset.subset(train, test, "sample")
    if dataset.parts is None and len(dataset.classes) > 1:  # an SVM needs two classes; which does not matter here
        few = replace(few, labels=torch.arange(len(few.labels)) % 2)
    return few


def estimate(
    work: Work, dataset: data.Dataset, hardware: Hardware, sizes: tuple[int, int] | None = None, light: bool = False
) -> float:
    """Seconds that `work` would take on the data set, or on one with these `sizes` of training and test split.

    A CPU times part of a batch, unless the model is `light`: then what a step costs whatever its batch weighs more.
    """
    train_size, test_size = sizes or (dataset.train_size, dataset.test_size)
    scenes = dataset.width > 20_000
    whole_batch = light or hardware.device.type == "cuda"
    few = sample(dataset, (16 if scenes else 128) if whole_batch else (2 if scenes else 16))
    watch = Stopwatch(hardware)
    with contextlib.redirect_stdout(io.StringIO()):
        work(few, watch)
        if not watch.size:  # nothing is trained: time it again, now that it is warm
            start = now(hardware.device)
            work(few, watch)
            return (now(hardware.device) - start) * (train_size + test_size) / len(few.points)
    afterwards = now(hardware.device) - watch.ended  # voting, and tests under corruption

    schedule = watch.schedule
    clouds = train_size if watch.size == few.train_size else train_size + test_size
    testing = math.ceil(schedule.epochs / schedule.evaluate_every) * watch.evaluation + afterwards
    trained = max(schedule.epochs * clouds, schedule.min_steps * min(schedule.batch_size, clouds))
    return trained * watch.per_cloud + testing * test_size / max(few.test_size, 1)
