"""What the stages share: the weights they start from, their setup, and running one in a RUN folder."""

from __future__ import annotations

import argparse
import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from torch import nn

import models
import point_rae
from fps_knn import InputError
from harness import cli, inputs, memory, presets, recipes, runs, schema, stopwatch
from harness.hardware import Hardware
from harness.schema import Settings
from harness.trainer import Trained, Trainer
from loaders import data
from models import Fields

if TYPE_CHECKING:
    from harness.recipes import Part


class Loaded(NamedTuple):
    checkpoint: models.Checkpoint
    origin: Settings  # how it was made


def load_finished(path: Path) -> Loaded:
    checkpoint = models.load_checkpoint(path)
    if "training" in checkpoint and path.is_dir():
        raise InputError(f"{path}: has not finished; resume it, or name its checkpoint.pt to use it as it stands")
    content = hashlib.sha256()
    for weight in checkpoint["weights"].values():
        content.update(weight.contiguous().numpy().data)
    origin = {"fingerprint": content.hexdigest()[:16], "finished": "training" not in checkpoint}
    return Loaded(checkpoint, cast(Settings, {**origin, **checkpoint["settings"]}))


@dataclass(frozen=True)
class Start:
    """Where a stage starts: a checkpoint's encoder, or a random one at the preset's size."""

    preset: str
    sizes: models.EncoderConfig
    recipe: str  # whose way of training: rae or dae
    checkpoint: models.Checkpoint | None = None
    origin: Settings | None = None
    small_set: bool = False  # a user's own few clouds, for which the presets have other lines

    @classmethod
    def of(
        cls, preset: str, checkpoint: Path | str | None = None, recipe: str | None = None, encoder: str | None = None
    ) -> Start:
        if checkpoint is None:
            return cls(preset, presets.encoder(preset, encoder, recipe or "dae"), recipe or "dae")
        stored, origin = load_finished(Path(checkpoint))
        if "encoder" not in stored:
            raise InputError(f"{checkpoint}: is a tokenizer; give it to pretrain.py as --tokenizer")
        recipe = recipe or ("rae" if stored["method"] == "rae" else "dae")
        return cls(preset, models.EncoderConfig(**stored["encoder"]), recipe, stored, origin)

    def on(self, dataset: data.Dataset | None) -> Start:
        """For training on this data set."""
        small = dataset is not None and ":" in dataset.name and dataset.train_size < presets.SMALL_SET
        return replace(self, small_set=small)

    @property
    def tags(self) -> list[str]:
        """The words by which a table's rows and a preset's lines know it."""
        tags = [self.recipe, self.sizes.encoder, "patches" if self.sizes.on_patches else "whole cloud"]
        tags += [f"stride {self.sizes.stride}", "pre-trained" if self.checkpoint else "scratch"]
        return [*tags, "small set"] if self.small_set else tags

    @property
    def decay(self) -> str:
        """Point-RAE's code decays its class and mask tokens; Point-DAE's spares them."""
        return "matrices and tokens" if self.recipe == "rae" else "matrices"

    @property
    def regressor_depth(self) -> int:
        """Layers in the checkpoint's regressor, which may be none; from scratch, in the preset's."""
        if self.checkpoint is None:
            return self.preset_regressor_depth
        layers = models.weights_under("regressor.layers.", self.checkpoint["weights"])
        return len({name.split(".")[0] for name in layers})

    @property
    def preset_regressor_depth(self) -> int:
        return presets.values(self.preset, "pretrain", "rae").get("regressor_depth", point_rae.Config.regressor_depth)

    def check_sizes(self, flags: Fields) -> None:
        """A checkpoint fixes every size but the number of points."""
        if self.checkpoint is None:
            recipes.refuse(flags, models.ENCODERS[self.sizes.encoder].build.unread, f"with {self.sizes.encoder}")
            return
        for name in recipes.flags_of(self.sizes).keys() - {"points"}:
            size = getattr(self.sizes, name)
            if flags.get(name, size) != size:
                raise InputError(f"the checkpoint has {recipes.dashed(name)} {size}, which is fixed")

    def encoder(self, sizes: models.EncoderConfig) -> models.Encoder:
        """A fresh encoder with the checkpoint's weights. Only a class token may be added or left out."""
        encoder = models.build_encoder(sizes)
        if self.checkpoint:
            stored = models.weights_under("encoder.", self.checkpoint["weights"])
            weights = {name: value for name, value in stored.items() if not name.startswith("cls_")}
            for name, value in encoder.state_dict().items():
                if name.startswith("cls_"):
                    weights[name] = stored.get(name, value)
            encoder.load_state_dict(weights)
        return encoder

    def load_regressor(self, regressor: nn.Module | None) -> None:
        if regressor and self.checkpoint:
            regressor.load_state_dict(models.weights_under("regressor.", self.checkpoint["weights"]))


@dataclass(frozen=True)
class Setup(recipes.Choices):
    """What a stage's `configure` decides, and its `train` follows."""

    start: Start
    facts: Settings  # what else the result depends on

    @property
    def sizes(self) -> models.EncoderConfig:
        return self.of(models.EncoderConfig)


def downstream(start: Start, recipe: Part, paper: Fields, tags: list[str], flags: Fields, **sampling: float) -> Setup:
    """The setup of a stage that evaluates an encoder. `sampling` is how the paper's own encoders read a cloud here."""
    start.check_sizes(flags)
    sizes = replace(start.sizes, **sampling) if presets.full_size(start.preset) else start.sizes  # type: ignore[arg-type]
    if start.checkpoint is None and sizes.encoder == "transformer":
        sizes = replace(sizes, init="torch")  # the authors' baselines keep PyTorch's initial weights
    choices = recipes.choose([recipe, sizes], paper, presets.values(start.preset, *tags, *start.tags), flags)
    facts: Settings = {"encoder": sizes.encoder, "recipe": start.recipe, "checkpoint": start.origin}
    return Setup(choices.parts, choices.changes, start, facts)


def describe(setup: Setup, encoder: models.Encoder, dataset: data.Dataset) -> models.Checkpoint:
    """What the checkpoint of a classifier, segmenter or detector says, besides its head's config."""
    return {"method": setup.start.recipe, "encoder": asdict(encoder.config), "classes": dataset.classes}


def parser(doc: str | None, *parts: type[Part]) -> argparse.ArgumentParser:
    flags = cli.stage_parser(doc, *parts)
    inputs.add_flags(flags)
    return flags


def downstream_parser(doc: str | None, recipe: type[Part]) -> argparse.ArgumentParser:
    flags = parser(doc, recipe, models.EncoderConfig)
    flags.add_argument("--checkpoint", type=Path, help="a pre-training RUN; without one the weights are random")
    text = "whose head and augmentation to use (default: the checkpoint's method, else dae)"
    flags.add_argument("--recipe", choices=("rae", "dae"), help=text)
    return flags


Train = Callable[[Setup, data.Dataset, Trainer], Trained]


def keep_first_recipe(setup: Setup, folder: Path, flags: Fields) -> None:
    """A RUN that began before some defaults changed keeps its own, so that its command still skips or resumes it."""
    earlier = runs.stored(folder / "settings.json")
    if not earlier or "config" not in earlier or earlier["config"].keys() & schema.ADDED.keys():
        return
    if flags.keys() >= earlier["changes"].keys() & {*schema.REDEFINED}:  # they were defaults then, or are typed again
        names = {*schema.REDEFINED} & setup.values.keys() - flags.keys()
        setup.update({name: schema.upgraded(earlier)["config"].get(name, setup.values[name]) for name in names})


def run(name: str, args: argparse.Namespace, setup: Setup, dataset: data.Dataset, train: Train) -> None:
    """Do what the command line asks: show its help, estimate its time, or train in its RUN folder."""
    if args.help:
        cli.show_help(args, setup.values)
        return
    if args.estimate:
        estimate(args, setup, dataset, train)
        return
    if args.out is None:
        raise InputError("--out is missing: name the RUN folder to write")

    hardware = Hardware(args.device, args.precision, args.compile, args.cuda_graphs)
    keep_first_recipe(setup, args.out, cli.given(args))
    shared = {"stage": name, "preset": args.preset, "seed": args.seed, "data": dataset.describe()}
    settings = {**shared, "holdout": args.holdout, **setup.facts, "config": setup.values, "changes": setup.changes}
    with runs.Run(args.out, settings) as folder:
        if folder.skip():
            return
        description = memory.record(dataset)
        description["settings"] = folder.settings
        trained = train(setup, dataset, Trainer(hardware, args.seed, folder, description))
        folder.finish(trained.metrics, hardware.describe())


def estimate(
    args: argparse.Namespace, setup: Setup, dataset: data.Dataset, train: Train, sizes: tuple[int, int] | None = None
) -> None:
    hardware, light = Hardware(args.device, args.precision), not presets.full_size(args.preset)
    seconds = stopwatch.estimate(partial(train, setup), dataset, hardware, sizes, light)
    print(json.dumps({"seconds": round(seconds, 1)}))
