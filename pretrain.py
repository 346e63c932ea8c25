"""Pre-train an encoder without labels, by Point-RAE, Point-DAE or Point-MAE (or with them, as a reference).

python pretrain.py --data data/ShapeNet55 --out runs/dae --method dae --encoder dgcnn
python pretrain.py --data data/ShapeNet55 --out runs/rae --method rae --tokenizer runs/dvae
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import classifier
import corruptions
import dvae
import fps_knn
import models
import point_dae
import point_rae
import tokenizer
from fps_knn import InputError
from harness import cli, health, inputs, memory, presets, recipes, runs, stage
from harness.hardware import Hardware
from harness.optimizer import Schedule
from harness.schema import Settings
from harness.trainer import Trained, Trainer, seed_all
from loaders import data
from loaders.files import atomic
from models import Fields
from point_dae import Config as DAE
from point_rae import Config as RAE


class Row(NamedTuple):
    epochs: int
    batch_size: int
    lr: float
    corruption: str
    model: Callable[..., nn.Module]  # (encoder, config) -> a module that returns its losses, alone or in an `Output`
    config: Any  # a dataclass; its annotated fields become flags


WHOLE, FC, MAE = DAE(objective="whole"), DAE(local_decoder="fc"), point_dae.POINT_MAE
dae, rae = point_dae.build, point_rae.PointRAE

# The first row that fits applies.
# fmt: off
PAPER: dict[recipes.Key, Row] = {  # epochs batch lr   corruption           model
    ("rae",):                     Row(300,  128, 1e-3, "drop_patch",        rae, RAE((0.8,), regressor_depth=4)),
    ("dae", "transformer"):       Row(300,  128, 1e-3, "affine+drop_patch", dae, DAE(mask_ratio=(0.5, 0.8))),
    ("dae", "hierarchical"):      Row(300,  128, 1e-3, "affine+drop_patch", dae, replace(FC, mask_ratio=(0.8,))),
    ("dae", "detr"):              Row(300,  16,  5e-4, "affine+drop_patch", dae, replace(FC, mask_ratio=(0.75,),
                                                                                         decoder_width=512)),
    ("dae", "dgcnn|dgcnn_seg"):   Row(1200, 128, 1e-3, "affine+drop_local", dae, WHOLE),
    ("dae", "pointnet"):          Row(300,  128, 1e-3, "affine",            dae, WHOLE),
    ("dae", "pointnet_seg"):      Row(1200, 128, 1e-3, "scale",             dae, WHOLE),
    ("dae", "point_transformer"): Row(300,  128, 1e-3, "affine+drop_patch", dae, WHOLE),
    ("dae",):                     Row(300,  128, 1e-3, "affine+drop_local", dae, WHOLE),
    ("mae", "transformer"):       Row(300,  128, 1e-3, "drop_patch",        dae, MAE),
    ("mae", "hierarchical"):      Row(300,  128, 1e-3, "drop_patch",        dae, replace(MAE, mask_ratio=(0.8,))),
    ("mae", "detr"):              Row(300,  16,  5e-4, "drop_patch",        dae, replace(MAE, mask_ratio=(0.75,),
                                                                                         decoder_width=512)),
    ("supervised",):              Row(300,  128, 1e-3, "none", classifier.Classifier, classifier.Config(classes=2)),
}
# fmt: on
PROBES = 20  # times that a long run scores its encoder


@dataclass(frozen=True)
class Recipe(Schedule):
    corruption: Annotated[str, "none, a name, or names joined by +; name:x sets a magnitude"] = "none"
    augment: Annotated[str, "augmentation of input and target alike, such as scale+translate"] = "none"
    pose: Annotated[Literal["manual", "random", "svd", "heading"], "fixed pose; manual is as stored"] = "manual"


def paper_row(method: str, encoder: str) -> Row:
    row = recipes.row(PAPER, [method, encoder])
    if row is None and method == "mae":
        raise InputError(f"Point-MAE masks a Transformer's patches; for {encoder}, give Point-DAE a masking corruption")
    if row is None:
        raise InputError(f"--method {method} has no row for {encoder} in pretrain.PAPER")
    return row


def default_config(method: str, encoder: str) -> DAE:
    """The paper's config of Point-DAE or Point-MAE, for use outside this stage."""
    row = paper_row(method, encoder)
    return replace(row.config, corruption=row.corruption)


def paper_augmentation(method: str, corruption: str, on_patches: bool) -> str:
    """Scale and translate. Point-DAE leaves out whatever its corruption does already."""
    if method != "dae":
        return "scale+translate"
    steps = corruptions.parse(corruption)
    if "affine" in steps or (on_patches and steps.keys() <= {"drop_patch"}):
        return "none"
    return "+".join(name for name in ("scale", "translate") if name not in steps) or "none"


def configure(
    preset: str = "paper", method: str = "dae", start: stage.Start | None = None, **flags: Any
) -> stage.Setup:
    """The paper's row, then the preset, then the flags. A `start` may bring a checkpoint to go on from."""
    recipe = "rae" if method == "rae" else "dae"
    start = replace(start, recipe=recipe) if start else stage.Start.of(preset, None, recipe, flags.get("encoder"))
    start.check_sizes(flags)
    sizes = start.sizes
    row = paper_row(method, sizes.encoder)
    corruption, tuned = row.corruption, presets.values(preset, "pretrain", method, *start.tags[1:])
    if start.checkpoint and start.checkpoint["method"] == method:  # it keeps its task, and its decoder's shape
        corruption = start.checkpoint["settings"].get("config", {}).get("corruption", corruption)
        tuned.update(start.checkpoint.get("model", {}))

    paper: Fields = dict(epochs=row.epochs, batch_size=row.batch_size, lr=row.lr, corruption=corruption)
    paper["augment"] = paper_augmentation(method, flags.get("corruption", corruption), sizes.on_patches)
    paper["decay"] = start.decay
    choices = recipes.choose([Recipe(), sizes, row.config], paper, tuned, flags, f"with --method {method}")
    facts: Settings = {"method": method, "encoder": sizes.encoder, "checkpoint": start.origin, "tokenizer": None}
    setup = stage.Setup(choices.parts, choices.changes, start, facts)
    check(setup, method, flags)
    return setup


def check(setup: stage.Setup, method: str, flags: Fields) -> None:
    """Refuse combinations without a meaning, before any data is read."""
    recipe, sizes = setup.of(Recipe), setup.sizes
    corruptions.parse_augmentation(recipe.augment)
    steps = corruptions.parse(recipe.corruption)
    if method == "supervised":
        recipes.refuse(flags, ["corruption"], "with --method supervised")
    if method == "rae":
        point_rae.check(setup.of(RAE), sizes)
    if method in ("rae", "mae") and recipe.corruption != "drop_patch":
        raise InputError(f"--method {method} only masks, by --corruption drop_patch; for others use --method dae")
    if method in ("dae", "mae"):
        config = setup.of(DAE)
        point_dae.check(config, sizes)
        if not sizes.on_patches or "drop_patch" not in steps:
            recipes.refuse(flags, ["mask_ratio"], "unless a Transformer drops patches; write drop_local:0.3 instead")
        if not config.objective.startswith("local"):
            recipes.refuse(flags, ["local_decoder", "decoder_depth", "global_weight"], "without a local loss")
        if config.objective == "local":
            recipes.refuse(flags, ["global_decoder", "global_weight"], "without a global loss")
        if sizes.encoder == "hierarchical":
            recipes.refuse(flags, ["decoder_depth"], "with the hierarchical decoder, which has a block per scale")


def build(setup: stage.Setup) -> nn.Module:
    row = paper_row(str(setup.facts["method"]), setup.sizes.encoder)
    model = row.model(setup.start.encoder(setup.sizes), setup.parts[-1])
    if checkpoint := setup.start.checkpoint:  # beyond the encoder, take whatever this method can use
        shapes = {name: value.shape for name, value in model.state_dict().items()}
        same = checkpoint["method"] == setup.facts["method"] and "model" in checkpoint
        fitting = {name: value for name, value in checkpoint["weights"].items() if shapes.get(name) == value.shape}
        model.load_state_dict(fitting if same else {}, strict=False)
    return model


def forward(model: Any, clouds: Tensor, teacher: tokenizer.Tokenizer | None = None, masked: int | None = None) -> Any:
    """A self-supervised model's output on clean clouds of any density."""
    if isinstance(model, point_dae.CloudDAE):  # it corrupts first, and samples afterwards
        return model(clouds)
    points = corruptions.resample(clouds, model.encoder.config.points)
    if isinstance(model, point_dae.SceneDAE):  # rooms are stored in metres
        points = corruptions.normalize(points)
    if isinstance(model, point_rae.PointRAE):
        return model(points, teacher.tokenize if teacher else None, masked=masked, new_step=True)
    return model(points) if masked is None else model(points, masked=masked)


def train(
    setup: stage.Setup, dataset: data.Dataset, trainer: Trainer, teacher: tokenizer.Tokenizer | None = None
) -> Trained:
    recipe, sizes, method, hardware = setup.of(Recipe), setup.sizes, setup.facts["method"], trainer.hardware

    # No result is ever measured on ShapeNet55, so it is used whole. Any other set keeps its test split unseen.
    size = len(dataset.labels) if dataset.name == memory.EXEMPT else dataset.train_size
    stored, labels = inputs.unlabelled(dataset, size, sizes.points, hardware), dataset.labels.to(hardware.device)
    seed_all(trainer.seed)
    model = build(setup)
    if teacher:
        teacher.to(hardware.device)
    if recipe.pose != "manual":
        batches = (dataset.clouds(index)[..., :3].to(hardware.device) for index in torch.arange(size).split(256))
        poses = torch.cat([corruptions.pose(batch, recipe.pose) for batch in batches])

    def clouds(index: Tensor) -> Tensor:
        return stored(index) if recipe.pose == "manual" else corruptions.transform(stored(index), poses[index])

    def losses(points: Tensor, label: Tensor, masked: int | None) -> dict[str, Tensor]:
        points = corruptions.augment(points, recipe.augment)
        if method == "supervised":
            logits = model(corruptions.resample(points, sizes.points))
            return {"loss": classifier.cross_entropy(logits, label).mean()}
        output = forward(model, points, teacher, masked)
        if isinstance(output, dict):
            return output
        return {**output.losses, "feature_spread": health.spread(output.feature)}

    probe = health.Probe.of(dataset, sizes.points, hardware)
    trainer.begin(model, recipe, {"method": str(method), "encoder": asdict(sizes), "model": asdict(setup.parts[-1])})
    for epoch in trainer.epochs(size):
        for index in epoch:
            masked = model.draw_masked() if isinstance(model, point_dae.PatchDAE | point_rae.PointRAE) else None
            trainer.step(losses, clouds(index), labels[index], masked)
        if probe and (epoch.last or epoch.number % max(recipe.epochs // PROBES, 2) == 0):
            epoch.log({"probe_accuracy": probe(model.get_submodule("encoder"))})

    if trainer.run and trainer.run.writes and method in ("rae", "dae", "mae") and sizes.encoder != "detr":
        seed_all(trainer.seed, recipe.epochs)  # three reconstructions, for the report
        shapes = clouds(torch.arange(3, device=hardware.device) * size // 3)
        views = reconstruct(model, shapes, teacher)
        with atomic(trainer.run.folder / runs.EXAMPLES) as file:
            np.savez(file, **{name: view.cpu().numpy() for name, view in views.items()})  # type: ignore[arg-type]
    return Trained(model, trainer.metrics())


@torch.no_grad()
def reconstruct(model: nn.Module, clouds: Tensor, teacher: tokenizer.Tokenizer | None) -> dict[str, Tensor]:
    """Clouds as they are, as the encoder sees them, and as the model rebuilds them."""
    output = forward(model, clouds, teacher)
    if isinstance(model, point_rae.PointRAE):
        patches = output.predicted
        if teacher:  # a cosine loss predicts a feature's direction alone; the tokenizer's fold needs a length too
            patches = teacher.fold(F.normalize(patches, dim=-1) * output.target.norm(dim=-1).mean()).fine
        rebuilt = torch.cat([output.seen, fps_knn.join(output.centers, patches)], 1)
    else:
        rebuilt = output.rebuilt
    clean = corruptions.resample(clouds, min(1024, clouds.shape[1]))
    return {"input": clean, "corrupted": output.seen, "reconstructed": rebuilt}


def find_teacher(args: argparse.Namespace, setup: stage.Setup) -> dvae.Teacher | None:
    if args.method != "rae" or setup.values["target"] == "points":
        cli.refuse(args, ["tokenizer"], "unless --method rae predicts its tokens")
        return None
    if args.tokenizer:
        return dvae.load(args.tokenizer, setup.sizes)
    if args.estimate:
        return dvae.untrained(args.preset)
    if args.help:
        return None
    raise InputError("--method rae needs --tokenizer RUN from dvae.py, or --target points")


def parser() -> argparse.ArgumentParser:
    configs = dict.fromkeys(type(row.config) for row in PAPER.values())
    flags = stage.parser(__doc__, Recipe, models.EncoderConfig, *configs)
    methods = dict.fromkeys(key[0] for key in PAPER)
    flags.add_argument("--method", choices=list(methods), help="pretext task (default: the checkpoint's, else dae)")
    flags.add_argument("--checkpoint", type=Path, help="a RUN whose weights to go on from, with a new schedule")
    flags.add_argument("--tokenizer", type=Path, help="for rae: the RUN folder of dvae.py")
    return flags


@cli.command
def main(argv: cli.Argv = None) -> None:
    args = parser().parse_args(argv)
    start = stage.Start.of(args.preset, args.checkpoint, "rae" if args.method == "rae" else None, args.encoder)
    args.method = args.method or (start.checkpoint["method"] if start.checkpoint else "dae")
    setup = configure(args.preset, args.method, start, **cli.given(args))
    teacher = find_teacher(args, setup)
    Hardware(args.device, args.precision)  # a wrong device is refused before the data is read
    starts = setup.start.checkpoint, teacher.checkpoint if teacher else None
    scenes, supervised = setup.sizes.encoder == "detr", args.method == "supervised"
    dataset = inputs.for_pretraining(args, *starts, scenes=scenes, labels=supervised)
    setup = configure(args.preset, args.method, start.on(dataset), **cli.given(args))

    # Two sizes follow from what is predicted.
    if teacher:
        setup.facts["tokenizer"] = teacher.origin
        setup.update({"target_width": teacher.model.config.width})
    if supervised:
        if len(dataset.labels[dataset.train].unique()) < 2:
            raise InputError(f"{args.data}: supervised pre-training needs at least two classes")
        setup.update({"classes": len(dataset.classes)})
    stage.run("pretrain", args, setup, dataset, partial(train, teacher=teacher.model if teacher else None))


if __name__ == "__main__":
    main()
