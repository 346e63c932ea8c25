"""Features, and with a classifier also labels, for point-cloud or mesh files.

python predict.py --checkpoint runs/rae-full --out predictions.npz chair.ply scans/

The .npz holds `files` and `features`; with a classifier also `labels`, `probabilities` and `classes`.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import classifier
import cli
import data
import engine
import models
import own_folder
import runs
import sources


def expand(inputs: list[Path]) -> list[Path]:
    files = []
    for path in inputs:
        if not path.exists():
            raise ValueError(f"{path}: no such file or folder")
        if not (found := own_folder.cloud_files(path) if path.is_dir() else [path]):
            raise ValueError(f"{path}: holds no point-cloud file")
        files += found
    return files


def load(files: list[Path], checkpoint: dict[str, Any], up_axis: str | None, device: torch.device) -> Tensor:
    """(files, points, 3), prepared as the checkpoint's training clouds were."""
    read = partial(sources.read_one, sources.UNLABELLED, up_axis or checkpoint["up_axis"])
    samples = data.read_all([sources.Part(path, "test", read) for path in files], checkpoint["normalized"])

    def batches() -> Iterator[Tensor]:
        for _, same_size in groupby((cloud for cloud, *_ in samples), len):
            while clouds := list(islice(same_size, 256)):
                yield torch.from_numpy(np.stack(clouds)).to(device)

    return torch.cat([data.to_count(batch, checkpoint["encoder"]["points"]).cpu() for batch in batches()])


@cli.command
def main(argv: cli.Argv = None) -> None:
    flags = cli.parser(__doc__)
    flags.add_argument("inputs", type=Path, nargs="+", metavar="FILE_OR_FOLDER")
    flags.add_argument("--checkpoint", type=Path, required=True, help="a RUN folder")
    flags.add_argument("--out", type=Path, required=True, help="the .npz file to write")
    flags.add_argument("--batch-size", type=int, default=32, help="clouds encoded at once")
    cli.add_device(flags)
    cli.add_up_axis(flags, default=None)
    args = flags.parse_args(argv)
    if args.out.suffix != ".npz" or args.batch_size < 1:
        raise ValueError(f"{args.out}: --out must end in .npz, and --batch-size be at least 1")
    if args.out.exists() and not own_folder.is_prediction(args.out):
        raise ValueError(f"{args.out}: exists and is not an output of predict.py; choose another --out")
    hardware, checkpoint = engine.Hardware(args.device, "fp32"), models.load_checkpoint(args.checkpoint)
    if "encoder" not in checkpoint:
        raise ValueError(f"{args.checkpoint}: is a tokenizer, which has no encoder")
    files = expand(args.inputs)
    clouds = load(files, checkpoint, args.up_axis, hardware.device)

    encoder = models.load_encoder(checkpoint).to(hardware.device)
    arrays: dict[str, Any] = {"files": [str(path) for path in files]}
    arrays["features"] = hardware.infer(encoder, clouds, args.batch_size).numpy()
    if "classifier" in checkpoint:
        model = classifier.restore(checkpoint).to(hardware.device)
        probabilities = hardware.infer(model, clouds, args.batch_size).softmax(1).numpy()
        classes = np.array(checkpoint["classes"])
        arrays |= {"labels": classes[probabilities.argmax(1)], "probabilities": probabilities, "classes": classes}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with runs.atomic(args.out) as file:
        np.savez(file, **arrays)
    for i, label in enumerate(arrays.get("labels", [])[:20]):
        print(f"{files[i]}: {label} ({arrays['probabilities'][i].max():.0%})")
    print(f"{args.out}: {', '.join(arrays)} for {len(files)} clouds")


if __name__ == "__main__":
    main()
