"""Pictures: the corruptions, a model's reconstructions, saliency maps, loss curves, and predicted parts and boxes.

python visualize.py corruptions --out gallery.png
python visualize.py reconstruct runs/dae runs/rae --data data/ShapeNet55 --out rebuilt.png
python visualize.py saliency runs/dae-saliency --data data/ScanObjectNN --out saliency.png
python visualize.py curves runs/dae runs/rae --out curves.png
python visualize.py predictions parts.npz --out parts.png

Without --data, the built-in shapes are drawn.
"""

from __future__ import annotations

import argparse
import math
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import classifier
import cli
import corruptions
import data
import fps_knn
import models
import own_folder
import point_dae
import point_rae
import pretrain
import readers
import runs
import saliency
import synthetic

SHOWN_SCORE = 0.3


class Panel(NamedTuple):
    title: str
    points: Tensor  # (n, 3)
    scores: Tensor | None = None  # (n,), for colour; without them colour shows depth
    colours: str = "coolwarm"


def new_figure(rows: int, columns: int, width: float, height: float) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure((width * columns, height * rows), dpi=110, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def draw_clouds(grid: list[list[Panel]], labels: list[str] | None = None) -> Any:
    """Every cloud from the same camera, y up, and to the same scale unless it would not fit."""
    right, up = torch.tensor([0.8, 0.0, -0.6]), torch.tensor([-0.25, 0.91, -0.33])
    camera = torch.stack([right, up, right.cross(up, 0)], 1)
    figure, axes = new_figure(len(grid), max(map(len, grid)), 1.9, 2.1)
    for ax in axes.flat:
        ax.set(xticks=[], yticks=[], aspect="equal", frame_on=False)
    for i, row in enumerate(grid):
        axes[i, 0].set_ylabel(textwrap.fill(labels[i], 28) if labels else "", fontsize=8, parse_math=False)
        for ax, panel in zip(axes[i], row, strict=False):
            x, y, depth = (panel.points.float() @ camera).T
            order, reach = depth.argsort(), max(1.0, 1.03 * float(torch.cat([x, y]).abs().max()))
            shade, colours = (depth, "viridis") if panel.scores is None else (panel.scores, panel.colours)
            ax.scatter(x[order], y[order], c=shade[order], cmap=colours, s=max(2500 / len(x), 3), linewidths=0)
            ax.set(xlim=(-reach, reach), ylim=(-reach, reach))
            ax.set_title(panel.title, fontsize=9, parse_math=False)
    return figure


def examples(args: argparse.Namespace) -> tuple[data.Dataset, Tensor]:
    """The data set and some of its clouds' indices, from the test split if it has one."""
    dataset = data.load(args.data, args.variant, args.up_axis)
    index = torch.arange(len(dataset.points))[dataset.test if dataset.test_size else dataset.train]
    return dataset, index[torch.randperm(len(index))[: args.count]]


def gallery(args: argparse.Namespace) -> Any:
    """Point-DAE, Fig. 1 and 2. CD is the Chamfer distance to the clean cloud, averaged over up to 64 shapes."""
    args.count = 64
    dataset, index = examples(args)
    dense = dataset.points[index]
    if args.data is None:  # the demo's clouds are too sparse to show much
        rng = np.random.default_rng(args.seed)
        shapes = [synthetic.shape(name, 1024, rng)[0] for name in ("chair", *synthetic.SHAPES)]
        dense = corruptions.normalize(torch.tensor(np.stack(shapes)).float())
    clean, panels = corruptions.resample(dense, min(1024, dense.shape[1])), []
    for name in ("none", *corruptions.NAMES, "view", "affine+drop_patch", "affine+drop_local"):
        corrupted = corruptions.corrupt(clean, name)
        title = "clean" if name == "none" else f"{name}\nCD {fps_knn.chamfer(corrupted, clean).mean():.4f}"
        panels.append(Panel(title, corrupted[0]))
    return draw_clouds([panels[i : i + 6] for i in range(0, len(panels), 6)])


def run_name(settings: dict[str, Any]) -> str:
    origin = settings.get("checkpoint") or settings
    changes = (f"{name} {cli.spelt(value)}" for name, value in origin["changes"].items())
    stage = [] if settings["stage"] in ("pretrain", "saliency") else [settings["stage"]]
    return ", ".join(filter(None, [origin.get("method"), settings.get("encoder"), *changes, *stage]))


def find_tokenizer(run: Path, checkpoint: dict[str, Any], given: Path | None) -> Any:
    """The tokenizer that a Point-RAE run predicted: the one given, or where convert.py or run_all.sh put it."""
    sizes, wanted = models.EncoderConfig(**checkpoint["encoder"]), checkpoint["settings"].get("tokenizer")
    for path in [given] if given else (run / "tokenizer", run.parent / "dvae", run.parent.parent / "dvae"):
        if given or path.is_dir():
            model, origin = pretrain.load_tokenizer(path, sizes)
            if not wanted or wanted["fingerprint"] == origin["fingerprint"]:
                return model
    raise ValueError(f"{run}: name the tokenizer that it was trained with, as --tokenizer RUN")


@torch.no_grad()
def rebuild(run: Path, clouds: Tensor, tokenizer: Path | None) -> tuple[Tensor, Tensor, str]:
    """What a pre-trained model sees of the clouds, what it rebuilds, and its name."""
    checkpoint = models.load_checkpoint(run)
    if "model" not in checkpoint or checkpoint["method"] == "supervised":
        raise ValueError(f"{run}: has no decoder; reconstructions need a self-supervised run of pretrain.py")
    rae, settings = checkpoint["method"] == "rae", checkpoint["settings"]
    config = (point_rae.Config if rae else point_dae.Config)(**checkpoint["model"])
    model = models.restore(point_rae.PointRAE if rae else point_dae.build, config, checkpoint)
    teacher = find_tokenizer(run, checkpoint, tokenizer) if rae and checkpoint["model"]["target"] == "tokens" else None
    corruption = settings.get("config", {}).get("corruption", "drop_patch")
    output = pretrain.forward(model, clouds, corruption, teacher.tokenize if teacher else None)
    if not rae:
        return output.seen, output.rebuilt, run_name(settings)
    patches = teacher.fold(output.predicted)[1] if teacher else output.predicted  # the tokenizer's fold reads f
    return output.seen, fps_knn.join(output.centers, patches), run_name(settings)


def reconstructions(args: argparse.Namespace) -> Any:
    """Point-DAE, Fig. 9 and 10; Point-RAE, Fig. 5. A Transformer rebuilds the masked patches only."""
    dataset, index = examples(args)
    clouds, grid, labels = dataset.points[index], [], []
    clean = corruptions.resample(clouds, min(1024, clouds.shape[1]))
    for run in args.runs:
        torch.manual_seed(args.seed)
        seen, rebuilt, name = rebuild(run, clouds, args.tokenizer)
        views = {"input": clean, "corrupted": seen, "reconstructed": rebuilt}
        grid.append([Panel(title, view[i]) for i in range(len(clouds)) for title, view in views.items()])
        labels.append(name)
    return draw_clouds(grid, labels)


def saliency_maps(args: argparse.Namespace) -> Any:
    """Point-DAE, Fig. 11: red points move the true class's logit most. CD is Table XIV's score for the shape."""
    dataset, index = examples(args)
    grid, labels = [], []
    for run in args.runs:
        checkpoint = models.load_checkpoint(run)
        if checkpoint.get("classes") != dataset.classes:
            raise ValueError(f"{run}: is not a classifier of {dataset.name}; saliency.py trains one")
        points, truth = data.to_count(dataset.points[index], checkpoint["encoder"]["points"]), dataset.labels[index]
        scores = saliency.saliency(classifier.restore(checkpoint), points, truth)
        titles = [
            f"{dataset.classes[y]}, CD {cd:.1f}" for y, cd in zip(truth, saliency.coverage(points, scores), strict=True)
        ]
        grid.append(list(map(Panel, titles, points, scores.argsort().argsort())))
        labels.append(run_name(checkpoint["settings"]))
    return draw_clouds(grid, labels)


def curves(args: argparse.Namespace) -> Any:
    """Point-DAE, Fig. 5; Point-RAE, Fig. 3: a panel for each logged quantity, a line for each run."""
    logs = {run: runs.read_log(run) for run in args.runs}
    if empty := [run for run, log in logs.items() if not log or "epoch" not in log[0]]:
        raise ValueError(f"{empty[0]}: has no log.jsonl of epochs")
    keys = list(
        dict.fromkeys(key for log in logs.values() for line in log for key in line if isinstance(line[key], float))
    )
    figure, axes = new_figure(math.ceil(len(keys) / 3), min(len(keys), 3), 4, 3.2)
    lines = {}
    for ax, key in zip(axes.flat, keys, strict=False):
        ax.set(title=key, xlabel="epoch")
        for i, (run, log) in enumerate(logs.items()):
            if points := [(line["epoch"], line[key]) for line in log if key in line]:
                (lines[run],) = ax.plot(*zip(*points, strict=True), color=f"C{i}", marker="." * (len(points) < 30))
    for ax in axes.flat[len(keys) :]:
        ax.remove()
    names = [run_name(runs.read_json(run / "settings.json")) for run in lines]
    figure.legend(lines.values(), names, loc="outside lower center", fontsize=8)
    return figure


def predictions(args: argparse.Namespace) -> Any:
    """The parts, or seen from above the boxes, of the first --count files in an output of predict.py."""
    from matplotlib.patches import Rectangle

    if len(args.runs) != 1 or not own_folder.is_prediction(args.runs[0]) or "offsets" not in np.load(args.runs[0]):
        raise ValueError(f"{args.runs[0]}: give one .npz that predict.py wrote with a segmenter or a detector")
    arrays = dict(np.load(args.runs[0]))
    shown = [(Path(file), slice(*arrays["offsets"][i : i + 2])) for i, file in enumerate(arrays["files"][: args.count])]
    if "parts" in arrays:
        panels = []
        for file, rows in shown:
            labelled = np.c_[readers.upright(arrays["points"][rows], file, args.up_axis), arrays["parts"][rows]]
            cloud = torch.from_numpy(readers.prepare(labelled, channels=4))
            panels.append(Panel(file.name, cloud[:, :3], cloud[:, 3].unique(return_inverse=True)[1], "Dark2"))
        return draw_clouds([panels[i : i + 6] for i in range(0, len(panels), 6)])
    figure, axes = new_figure(1, len(shown), 6, 6)
    for ax, (file, rows) in zip(axes[0], shown, strict=True):
        scene = readers.read(file, "y")
        x, y, z = scene[:: len(scene) // 20_000 + 1].T
        ax.scatter(x, y, c=-z, s=2, cmap="gray", alpha=0.5, linewidths=0)
        ax.set(aspect="equal", xlabel="metres")
        ax.set_title(f"{file.name}: boxes that score over {SHOWN_SCORE}", fontsize=9, parse_math=False)
        for box, label, score in zip(*(arrays[name][rows] for name in ("boxes", "labels", "scores")), strict=True):
            if score > SHOWN_SCORE:
                corner, colour = box[:2] - box[3:5] / 2, f"C{np.unique(arrays['labels']).tolist().index(label)}"
                ax.add_patch(Rectangle(corner, box[3], box[4], fill=False, color=colour, linewidth=1.5))
                ax.text(*corner, f"{label} {score:.2f}", color=colour, fontsize=7, va="top", parse_math=False)
    return figure


@cli.command
def main(argv: cli.Argv = None) -> None:
    pictures = {"corruptions": gallery, "reconstruct": reconstructions, "saliency": saliency_maps, "curves": curves}
    pictures["predictions"] = predictions
    flags = cli.parser(__doc__)
    flags.add_argument("picture", choices=pictures)
    flags.add_argument("runs", type=Path, nargs="*", metavar="RUN", help="a row or a line for each")
    flags.add_argument("--out", type=Path, required=True, help="the .png, .pdf or .svg file to write")
    flags.add_argument("--data", type=Path, help="the data set to draw shapes from")
    flags.add_argument("--count", type=int, default=3, help="shapes per row")
    flags.add_argument("--seed", type=int, default=0, help="picks the shapes and their corruptions")
    flags.add_argument("--tokenizer", type=Path, help="a Point-RAE run's tokenizer, if it lies elsewhere")
    cli.add_variant(flags)
    cli.add_up_axis(flags)
    args = flags.parse_intermixed_args(argv)
    if bool(args.runs) == (args.picture == "corruptions") or args.count < 1:
        raise ValueError("corruptions takes no RUN, the other pictures take at least one, and --count is at least 1")
    if args.out.suffix not in (".png", ".pdf", ".svg"):
        raise ValueError(f"{args.out}: --out must end in .png, .pdf or .svg")
    torch.manual_seed(args.seed)
    figure = pictures[args.picture](args)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with runs.atomic(args.out) as file:
        figure.savefig(file, format=args.out.suffix[1:])
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
