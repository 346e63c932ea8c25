"""Train a classifier on a labelled set: the whole network (full), or a head on the frozen encoder (linear, mlp3).

python finetune.py --data data/ScanObjectNN --variant pb_t50_rs --out runs/rae-full --checkpoint runs/rae
"""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Annotated, Literal, NamedTuple

import torch
from torch import Tensor

import classifier
import corruptions
from fps_knn import InputError
from harness import cli, inputs, recipes, replicas, scores, stage
from harness.hardware import Hardware
from harness.optimizer import Schedule
from harness.trainer import Trained, Trainer, seed_all
from loaders import data, layouts
from models import Fields

Readout = Literal["a", "b", "c", "d", "sum", "class", "pooled"]


class Row(NamedTuple):
    epochs: int
    batch_size: int
    lr: float
    readout: Readout
    smoothing: float = 0.0


# The first row that fits applies. `regressor` is Point-RAE's Transformer, unless it was pre-trained without one.
# fmt: off
PAPER: dict[recipes.Key, Row] = {  #   epochs batch lr   read-out
    ("rae", "regressor", "full"):   Row(300, 32, 5e-4, "b"),
    ("rae", "regressor", "linear"): Row(300, 32, 1e-3, "c"),
    ("rae", "regressor", "mlp3"):   Row(300, 32, 1e-3, "d"),
    ("rae", "transformer", "full"): Row(300, 32, 5e-4, "a"),
    ("rae", "transformer"):         Row(300, 32, 1e-3, "a"),
    ("dae", "transformer", "full"): Row(300, 32, 5e-4, "class"),
    ("dae", "whole cloud", "full"): Row(200, 32, 5e-4, "pooled", smoothing=0.3),
    ("dae", "whole cloud"):         Row(200, 32, 1e-3, "pooled", smoothing=0.3),
    ("full",):                      Row(300, 32, 5e-4, "pooled"),
    ("linear|mlp3",):               Row(300, 32, 1e-3, "pooled"),
}
ON_DATA: dict[recipes.Key, Fields] = {  # `scans` is ScanObjectNN
    ("scans", "rae"):         dict(augment="rotate_y",        rsmix=True,  votes=0),
    ("scans", "transformer"): dict(augment="rotate_y",        rsmix=False, votes=0),
    ("scans",):               dict(augment="scale+translate", rsmix=False, votes=0),
    ("shapes",):              dict(augment="scale+translate", rsmix=False, votes=10),
}
# fmt: on
SCAN_POINTS = 2048  # what encoders with patches read of ScanObjectNN
RSMIX_SMOOTHING = 0.2  # Point-RAE's, wherever it mixes


@dataclass(frozen=True)
class Recipe(Schedule):
    clip: float = 10
    layer_decay: Annotated[float, "rate of each Transformer block as a share of the next one's; 1 for none"] = 1.0
    protocol: Annotated[Literal["full", "linear", "mlp3"], "what is trained"] = "full"
    readout: Annotated[Readout, "a to d: Point-RAE's Fig. 4; class: [class token; max]; pooled: the probe's"] = "pooled"
    augment: Annotated[str, "augmentation, such as scale+translate or rotate_y"] = "none"
    rsmix: Annotated[bool, "mix clouds by RSMix"] = False
    smoothing: Annotated[float, "share of the label given to other classes"] = 0.0
    votes: Annotated[int, "augmented passes averaged for the voting figure; 0 for none"] = 0
    use_size: Annotated[bool, "the head also reads each object's extents, in the files' units"] = False


def tags_of(start: stage.Start, data_name: str, protocol: str) -> list[str]:
    tags = [*start.tags, protocol, "scans" if data_name in layouts.VARIANTS else "shapes"]
    if start.recipe == "rae" and start.sizes.encoder == "transformer" and start.regressor_depth:
        tags.append("regressor")
    return tags


def paper_recipe(start: stage.Start, data_name: str, flags: Fields) -> Fields:
    """The rows of the two tables that fit."""
    tags = tags_of(start, data_name, flags.get("protocol", "full"))
    row, on_data = recipes.row(PAPER, tags), recipes.row(ON_DATA, tags)
    assert row and on_data
    paper = {**row._asdict(), **on_data, "decay": start.decay}
    if start.recipe == "rae" and flags.get("rsmix", paper["rsmix"]):
        paper["smoothing"] = RSMIX_SMOOTHING
    return paper


def choose(name: str, start: stage.Start, data_name: str, paper: Fields, flags: Fields, dense: bool) -> stage.Setup:
    """The `paper`'s recipe for the stage `name`, then the preset, then the flags. `dense` reads scans whole."""
    tags = tags_of(start, data_name, flags.get("protocol", "full"))
    sampling = {"points": SCAN_POINTS} if dense and "scans" in tags and "patches" in tags else {}
    tags += [name, paper["augment"], f"read-out {paper['readout']}"]
    setup = stage.downstream(start, Recipe(), paper, tags, flags, **sampling)

    recipe = setup.of(Recipe)
    corruptions.parse_augmentation(recipe.augment)
    if name in ("robustness", "saliency"):
        recipes.refuse(flags, ["use_size"], "where only the points are put to the test")
    if recipe.smoothing >= 1:
        raise InputError("--smoothing must be below 1")
    if start.sizes.encoder != "transformer" or recipe.protocol != "full":
        recipes.refuse(flags, ["layer_decay"], "unless a whole transformer is fine-tuned")
    if recipe.readout != "pooled" and start.sizes.encoder != "transformer":
        raise InputError(f"--readout {recipe.readout} reads the tokens of transformer, not of {start.sizes.encoder}")
    if recipe.readout in classifier.REGRESSOR_READOUTS and not start.regressor_depth:
        raise InputError(f"--readout {recipe.readout} reads a regressor, and the checkpoint has none; use --readout a")
    return setup


def configure(start: stage.Start, data_name: str = "", **flags: object) -> stage.Setup:
    return choose("finetune", start, data_name, paper_recipe(start, data_name, flags), flags, dense=True)


def build(setup: stage.Setup, classes: int) -> classifier.Classifier:
    """A classifier with the checkpoint's encoder and regressor, and a new head."""
    start, recipe, sizes = setup.start, setup.of(Recipe), setup.sizes
    head = classifier.DAE_HEADS.get(sizes.encoder, {}) if start.recipe == "dae" else {}
    if recipe.protocol == "linear":
        head = {"hidden": (), "dropout": ()}
    depth = start.regressor_depth or start.preset_regressor_depth
    frozen = recipe.protocol != "full"
    config = classifier.Config(classes, recipe.readout, **head, regressor_depth=depth, frozen=frozen)
    config = replace(config, use_size=recipe.use_size)
    if recipe.readout == "class":
        sizes = replace(sizes, class_token=True)
    model = classifier.Classifier(start.encoder(sizes), config)
    start.load_regressor(model.regressor)
    return model


def point_pool(dataset: data.Dataset, count: int, hardware: Hardware) -> Tensor:
    """The FPS points that training draws its `count` from: 1,200 for 1,024, if the data has that many."""
    return data.at_count(dataset, max(min(count * 1200 // 1024, dataset.smallest), count), hardware.device)


def scored_clouds(dataset: data.Dataset, count: int, hardware: Hardware, pool: Tensor | None = None) -> Tensor:
    """The test split as a classifier reads it: `count` FPS points of the pool."""
    pool = point_pool(dataset, count, hardware) if pool is None else pool
    return hardware.infer(lambda batch: data.to_count(batch, count), pool[dataset.test], 256)


def train(
    setup: stage.Setup, dataset: data.Dataset, trainer: Trainer, model: classifier.Classifier | None = None
) -> Trained:
    """Train a new classifier, or `model`, and score the test split."""
    recipe, count, hardware = setup.of(Recipe), setup.sizes.points, trainer.hardware
    if model is None:
        seed_all(trainer.seed)
        model = build(setup, len(dataset.classes))
    pool = point_pool(dataset, count, hardware)
    test, truth = hardware.hold(scored_clouds(dataset, count, hardware, pool)), dataset.labels[dataset.test]
    clouds, labels = hardware.hold(pool[dataset.train]), dataset.labels.to(hardware.device)
    extents = dataset.extents.to(hardware.device)
    groups = [model.group(batch.to(hardware.device)) for batch in test.split(256)]  # once for all evaluations
    scored = test, extents[dataset.test], *(torch.cat(parts) for parts in zip(*groups, strict=True))
    if recipe.use_size:
        model.sizes.fit(dataset.extents[dataset.train])

    def losses(points: Tensor, extent: Tensor, label: Tensor) -> dict[str, Tensor]:
        points = corruptions.resample(points, count)
        if recipe.rsmix:
            points, partner, share = corruptions.rsmix(points)
        logits = model(corruptions.augment(points, recipe.augment), extent)
        loss = classifier.cross_entropy(logits, label, recipe.smoothing)
        if recipe.rsmix:
            loss = loss.lerp(classifier.cross_entropy(logits, label[partner], recipe.smoothing), share)
        return {"loss": loss.mean()}

    def predict(exact: bool) -> Tensor:
        return replicas.divide(partial(trainer.evaluate, model, exact=exact), scored).argmax(1)

    trainer.begin(model, recipe, {**stage.describe(setup, model.encoder, dataset), "classifier": asdict(model.config)})
    for epoch in trainer.epochs(len(clouds)):
        for index in epoch:
            trainer.step(losses, hardware.take(clouds, index), extents[index], labels[index])
        if epoch.last:
            epoch.log(scores.classification(predict(exact=True), truth, dataset.classes))
        elif epoch.evaluates:
            epoch.log({"accuracy": scores.accuracy(predict(exact=False), truth)})
    metrics = trainer.metrics("accuracy")

    def vote(points: Tensor, extent: Tensor) -> Tensor:
        return model(corruptions.augment(corruptions.resample(points, count), recipe.augment), extent)

    if recipe.votes:
        seed_all(trainer.seed, recipe.epochs)
        dense = pool[dataset.test], extents[dataset.test]
        passes = [hardware.infer(vote, dense, recipe.batch_size, False) for _ in range(recipe.votes)]
        metrics["voting_accuracy"] = scores.accuracy(sum(passes[1:], passes[0]).argmax(1), truth)
    return Trained(model, metrics)


@cli.command
def main(argv: cli.Argv = None) -> None:
    args = stage.downstream_parser(__doc__, Recipe).parse_args(argv)
    start = stage.Start.of(args.preset, args.checkpoint, args.recipe, args.encoder)
    dataset = inputs.labelled(args, start.checkpoint)
    stage.run("finetune", args, configure(start.on(dataset), dataset.name, **cli.given(args)), dataset, train)


if __name__ == "__main__":
    main()
