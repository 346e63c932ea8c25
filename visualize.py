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
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

import classifier
import corruptions
import dvae
import fps_knn
import models
import point_dae
import point_rae
import pretrain
import saliency
import tokenizer
from fps_knn import InputError
from harness import cli, memory, runs
from harness.schema import Settings
from loaders import data, own_folder, readers, synthetic
from loaders.files import read_json
from loaders.sources import printable
from reporting import figures, results
from reporting.figures import Panel

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN_SCORE = 0.3


def examples(args: argparse.Namespace) -> tuple[data.Dataset, Tensor]:
    """The data set and some of its clouds' indices, from the test split if it has one."""
    inherited = memory.reading([models.load_checkpoint(run) for run in args.runs])
    dataset = data.load(args.data, args.variant, args.up_axis, columns=args.columns, inherited=inherited)
    index = torch.arange(len(dataset.labels))[dataset.test if dataset.test_size else dataset.train]
    return dataset, index[torch.randperm(len(index))[: args.count]]


def gallery(args: argparse.Namespace) -> Figure:
    """Point-DAE, Fig. 1 and 2. CD is the Chamfer distance to the clean cloud, averaged over up to 64 shapes."""
    args.count = 64
    dataset, index = examples(args)
    dense = dataset.clouds(index)[..., :3]
    if args.data is None:  # the demo's clouds are too sparse to show much
        rng = np.random.default_rng(args.seed)
        shapes = [synthetic.shape(name, 1024, rng)[0] for name in ("chair", *synthetic.SHAPES)]
        dense = corruptions.normalize(torch.tensor(np.stack(shapes)).float())
    clean, panels = corruptions.resample(dense, min(1024, dense.shape[1])), []
    for name in ("none", *corruptions.NAMES, "view", "affine+drop_patch", "affine+drop_local"):
        corrupted = corruptions.corrupt(clean, name)
        title = "clean" if name == "none" else f"{name}\nCD {fps_knn.chamfer(corrupted, clean).mean():.4f}"
        panels.append(Panel(title, corrupted[0]))
    return figures.draw_clouds([panels[i : i + 6] for i in range(0, len(panels), 6)])


def run_names(folders: list[Path]) -> list[str]:
    """Each run's model, or its folder where two would share a name."""
    settings = (
        read_json(run / "settings.json") if run.is_dir() else models.load_checkpoint(run)["settings"] for run in folders
    )
    names = [results.model_name(cast(Settings, each)) for each in settings]
    return list(map(printable, names if len({*names}) == len(names) else folders))


def find_tokenizer(run: Path, checkpoint: models.Checkpoint, given: Path | None) -> tokenizer.Tokenizer:
    """The tokenizer that a Point-RAE run predicted: the one given, or where convert.py or run_all.sh put it."""
    sizes, wanted = models.EncoderConfig(**checkpoint["encoder"]), checkpoint["settings"].get("tokenizer")
    for path in [given] if given else (run / "tokenizer", run.parent / "dvae", run.parent.parent / "dvae"):
        if given or path.is_dir():
            teacher = dvae.load(path, sizes)
            if not wanted or (teacher.origin and wanted["fingerprint"] == teacher.origin["fingerprint"]):
                return teacher.model
    raise InputError(f"{run}: name the tokenizer that it was trained with, as --tokenizer RUN")


def rebuild(run: Path, clouds: Tensor, args: argparse.Namespace) -> figures.Views:
    checkpoint = models.load_checkpoint(run)
    if "model" not in checkpoint or checkpoint["method"] == "supervised":
        raise InputError(f"{run}: has no decoder; reconstructions need a self-supervised run of pretrain.py")
    rae = checkpoint["method"] == "rae"
    config = point_rae.Config(**checkpoint["model"]) if rae else point_dae.Config(**checkpoint["model"])
    model = models.restore(point_rae.PointRAE if rae else point_dae.build, config, checkpoint)
    predicts_tokens = isinstance(config, point_rae.Config) and config.target == "tokens"
    teacher = find_tokenizer(run, checkpoint, args.tokenizer) if predicts_tokens else None
    torch.manual_seed(args.seed)
    if (pose := checkpoint["settings"].get("config", {}).get("pose", "manual")) != "manual":
        clouds = corruptions.transform(clouds, corruptions.pose(clouds, pose))
    return pretrain.reconstruct(model, clouds, teacher)


def reconstructions(args: argparse.Namespace) -> Figure:
    """Point-DAE, Fig. 9 and 10; Point-RAE, Fig. 5. Point-DAE's Transformer shows the masked patches only."""
    dataset, index = examples(args)
    views = [rebuild(run, dataset.clouds(index)[..., :3], args) for run in args.runs]
    return figures.draw_views(dict(zip(run_names(args.runs), views, strict=True)))


def saliency_maps(args: argparse.Namespace) -> Figure:
    """Point-DAE, Fig. 11: red points move the true class's logit most. CD is Table XIV's score for the shape."""
    dataset, index = examples(args)
    grid = []
    for run in args.runs:
        checkpoint = models.load_checkpoint(run)
        if checkpoint.get("classes") != dataset.classes:
            raise InputError(f"{run}: is not a classifier of {dataset.name}; saliency.py trains one")
        points = data.to_count(dataset.clouds(index)[..., :3], checkpoint["encoder"]["points"])
        truth = dataset.labels[index]
        model = partial(classifier.restore(checkpoint), extents=dataset.extents[index])
        scores = saliency.saliency(model, points, truth)
        distances = saliency.coverage(points, scores)
        titles = [f"{printable(dataset.classes[y])}, CD {cd:.1f}" for y, cd in zip(truth, distances, strict=True)]
        grid.append(list(map(Panel, titles, points, scores.argsort().argsort())))
    return figures.draw_clouds(grid, run_names(args.runs))


def curves(args: argparse.Namespace) -> Figure:
    """Point-DAE, Fig. 5; Point-RAE, Fig. 3: a panel for each logged quantity, a line for each run."""
    logs = {run: runs.read_log(run) for run in args.runs}
    if empty := [run for run, log in logs.items() if not log or "epoch" not in log[0]]:
        raise InputError(f"{empty[0]}: has no log.jsonl of epochs")
    return figures.draw_curves({name: [logs[run]] for name, run in zip(run_names(args.runs), args.runs, strict=True)})


def predictions(args: argparse.Namespace) -> Figure:
    """The parts, or seen from above the boxes, of the first --count files in an output of predict.py."""
    from matplotlib.patches import Rectangle

    path = args.runs[0]
    arrays = dict(np.load(path)) if path.suffix == ".npz" and own_folder.is_prediction(path) else {}
    if len(args.runs) != 1 or "offsets" not in arrays:
        raise InputError(f"{path}: give one .npz that predict.py wrote with a segmenter or a detector")
    shown = [(Path(file), slice(*arrays["offsets"][i : i + 2])) for i, file in enumerate(arrays["files"][: args.count])]
    up_axis = str(arrays.get("up_axis", "auto")) if args.up_axis == "auto" else args.up_axis
    if "parts" in arrays:
        panels = []
        for file, rows in shown:
            labelled = np.c_[readers.upright(arrays["points"][rows], file, up_axis), arrays["parts"][rows]]
            cloud = torch.from_numpy(readers.prepare(labelled, channels=4))
            panels.append(
                Panel(printable(file.name), cloud[:, :3], cloud[:, 3].unique(return_inverse=True)[1], "Dark2")
            )
        return figures.draw_clouds([panels[i : i + 6] for i in range(0, len(panels), 6)])
    figure, axes = figures.new_figure(1, len(shown), 6, 6)
    for ax, (file, rows) in zip(axes[0], shown, strict=True):
        scene = readers.read(file, "y", columns=args.columns or tuple(arrays.get("columns", ())) or None)
        x, y, z = scene[:: len(scene) // 20_000 + 1].T
        ax.scatter(x, y, c=-z, s=2, cmap="gray", alpha=0.5, linewidths=0)
        ax.set(aspect="equal", xlabel="metres")
        ax.set_title(f"{printable(file.name)}: boxes that score over {SHOWN_SCORE}", fontsize=9, parse_math=False)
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
    cli.add_columns(flags)
    args = flags.parse_intermixed_args(argv)
    if bool(args.runs) == (args.picture == "corruptions") or args.count < 1:
        raise InputError("corruptions takes no RUN, the other pictures take at least one, and --count is at least 1")
    if args.out.suffix not in (".png", ".pdf", ".svg"):
        raise InputError(f"{args.out}: --out must end in .png, .pdf or .svg")
    torch.manual_seed(args.seed)
    figures.save(pictures[args.picture](args), args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
