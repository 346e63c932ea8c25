"""Helpers, and writers of small data sets in each official layout."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import layouts
import models
import synthetic

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not (SHARED / "parity").is_dir(), reason="needs the development data")
NAMES = list(synthetic.SHAPES)


def result(run):
    return json.loads((Path(run) / "result.json").read_text())


def demo(stage, out, *flags):
    stage.main(["--preset", "demo", "--out", out, *flags])
    return result(out)


def refused(stage, *flags):
    """The one-message error that a command stops with."""
    with pytest.raises(SystemExit) as stop:
        stage.main(flags)
    assert str(stop.value).startswith("error: ")
    return str(stop.value)


def script(name, *flags):
    return [sys.executable, str(ROOT / f"{name}.py"), *map(str, flags)]


def run_all(*flags, cwd):
    command = ["bash", str(ROOT / "run_all.sh"), *map(str, flags)]
    environment = os.environ | {"PYTHON": sys.executable}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def same_weights(a, b):
    a, b = (models.load_checkpoint(run)["weights"] for run in (a, b))
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def sphere(b, n, dtype=torch.float32):
    return torch.nn.functional.normalize(torch.randn(b, n, 3, dtype=dtype), dim=-1)


def parameters(module):
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


class Trap:
    """Unpickling it would create a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def clouds(labels, n=160, seed=0):
    rng = np.random.default_rng(seed)
    return np.stack([synthetic.shape(NAMES[label % len(NAMES)], n, rng)[0] for label in labels]).astype(np.float32)


def with_normals(points):
    return np.concatenate([points, np.ones_like(points)], -1)


def splits(classes=3, train=4, test=2, n=160):
    for seed, (split, count) in enumerate((("train", train), ("test", test))):
        labels = np.arange(classes * count) % classes
        yield split, clouds(labels, n, seed), labels


def write_hdf5(path, points, labels):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["data"], file["label"] = points, labels


def write_folder(root, **sizes):
    for split, points, labels in splits(**sizes):
        for i, (cloud, label) in enumerate(zip(points, labels, strict=True)):
            (root / NAMES[label] / split).mkdir(parents=True, exist_ok=True)
            np.save(root / NAMES[label] / split / f"{i:03}.npy", cloud)
    return root


def write_shapenet(root, lists=True, **sizes):
    (root / "shapenet_pc").mkdir(parents=True)
    for split, points, labels in splits(**sizes):
        names = [f"0269115{label}-{split}-{i}.npy" for i, label in enumerate(labels)]  # real ids hold hyphens too
        for name, cloud in zip(names, points, strict=True):
            np.save(root / "shapenet_pc" / name, cloud.astype(np.float64))
        if lists:
            (root / "ShapeNet-55").mkdir(exist_ok=True)
            (root / "ShapeNet-55" / f"{split}.txt").write_text("\n".join(names) + "\n")
    return root


def write_modelnet(root, release, **sizes):
    root.mkdir(parents=True)
    prefix = "" if release == "hdf5" else "modelnet40_"
    (root / f"{prefix}shape_names.txt").write_text("\n".join(layouts.MODELNET40) + "\n")
    for split, points, labels in splits(**sizes):
        if release == "dat":
            content = [list(with_normals(points)), [np.array([label], np.int32) for label in labels]]
            (root / f"modelnet40_{split}_8192pts_fps.dat").write_bytes(pickle.dumps(content))
        elif release == "hdf5":
            for i, half in enumerate(np.array_split(np.arange(len(labels)), 2)):
                write_hdf5(root / f"ply_data_{split}{i}.h5", points[half], labels[half, None].astype(np.uint8))
            (root / f"{split}_files.txt").write_text(f"data/x/ply_data_{split}0.h5\ndata/x/ply_data_{split}1.h5\n")
        else:
            kinds = [layouts.MODELNET40[label] for label in labels]
            names = [f"{kind}_{i + 5000 * (split == 'test'):04}" for i, kind in enumerate(kinds)]
            (root / f"modelnet40_{split}.txt").write_text("\n".join(names) + "\n")
            for kind, name, cloud in zip(kinds, names, points, strict=True):
                (root / kind).mkdir(exist_ok=True)
                np.savetxt(root / kind / f"{name}.txt", with_normals(cloud), "%.6f", ",")
    return root


def write_folds(root, n=160):
    for way in 5, 10:
        for shot in 10, 20:
            (root / f"{way}way_{shot}shot").mkdir(parents=True)
            content = {
                split: [
                    (cloud, int(y), np.array([y + 7])) for cloud, y in zip(with_normals(points), labels, strict=True)
                ]
                for split, points, labels in splits(way, shot, 2, n)
            }
            for fold in range(10):
                (root / f"{way}way_{shot}shot" / f"{fold}.pkl").write_bytes(pickle.dumps(content))
    return root


def write_scanobjectnn(root, **sizes):
    files = {1: "main_split/{}_objectdataset.h5", 2: "main_split_nobg/{}_objectdataset.h5"}
    files |= {3: "main_split/{}_objectdataset_augmentedrot_scale75.h5", 4: "split1/{}_objectdataset.h5"}
    for offset, name in files.items():
        for split, points, labels in splits(**sizes):
            write_hdf5(root / "h5_files" / name.format(split.replace("train", "training")), points + offset, labels)
    return root
