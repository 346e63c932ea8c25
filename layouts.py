"""Recognise a data set's folder and list what to read from it. docs/data.md shows each layout."""

from __future__ import annotations

import os
import pickle
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import readers

MODELNET40 = (
    "airplane bathtub bed bench bookshelf bottle bowl car chair cone cup curtain desk door dresser flower_pot "
    "glass_box guitar keyboard lamp laptop mantel monitor night_stand person piano plant radio range_hood sink sofa "
    "stairs stool table tent toilet tv_stand vase wardrobe xbox"
).split()
SCANOBJECTNN = "bag bin box cabinet chair desk display door shelf table bed pillow sink sofa toilet".split()
VARIANTS = {  # of ScanObjectNN: folder and file name
    "obj_bg": ("main_split", "objectdataset.h5"),
    "obj_only": ("main_split_nobg", "objectdataset.h5"),
    "pb_t50_rs": ("main_split", "objectdataset_augmentedrot_scale75.h5"),
}
OFFICIAL_SIZES = {  # training and test clouds; a set of any other size is not the papers' benchmark
    "shapenet55": [(41952, 10518), (52470, 0)],
    "modelnet40": [(9843, 2468), (9840, 2468)],
    "obj_bg": [(2309, 581)],
    "obj_only": [(2309, 581)],
    "pb_t50_rs": [(11416, 2882)],
}
SPLITS = ("train", "test")
UNLABELLED = -1
Samples = Iterable[tuple[np.ndarray, int]]


class Part(NamedTuple):
    """A file, and how to get (cloud, label) pairs out of it."""

    path: Path
    split: str
    read: Callable[[Path], Samples]


@dataclass(frozen=True)
class Source:
    name: str  # a key of OFFICIAL_SIZES, or else "folder:<its name>"
    root: Path
    classes: list[str]
    parts: list[Part]
    lists: list[Path] = field(default_factory=list)  # other files that decide what is read

    @property
    def normalized(self) -> bool:
        return self.name not in (*VARIANTS, "modelnet_c")


# Files that hold many clouds


class ArrayUnpickler(pickle.Unpickler):
    """Admits plain containers and numeric NumPy arrays, and nothing that could run code."""

    def find_class(self, module: str, name: str) -> Any:
        def numeric(code: Any, *_: Any) -> np.dtype:
            if np.dtype(code).kind not in "biuf":
                raise pickle.UnpicklingError(f"it holds an array of {np.dtype(code)}")
            return np.dtype(code, copy=True)

        admitted = {
            "numpy.dtype": numeric,
            "numpy.ndarray": None,  # only ever an argument of _reconstruct
            "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0),
            "numpy.core.multiarray.scalar": lambda dtype, raw: np.frombuffer(raw, dtype)[0],
            "numpy.core.numeric._frombuffer": lambda raw, dtype, shape, order: np.frombuffer(raw, dtype).reshape(
                shape, order=order
            ),
            "_codecs.encode": lambda text, _: text.encode("latin1"),
        }
        if (key := f"{module.replace('numpy._core', 'numpy.core')}.{name}") not in admitted:
            raise pickle.UnpicklingError(f"it would call {module}.{name}; only arrays and containers are admitted")
        return admitted[key]


def unpickle(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            return ArrayUnpickler(file).load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"refused as a pickle: {error}") from None


def pairs(clouds: Any, labels: Any) -> Samples:
    labels = np.asarray(labels).reshape(-1)
    if len(clouds) != len(labels):
        raise ValueError(f"has {len(clouds)} clouds but {len(labels)} labels")
    return zip(clouds, labels.astype(int).tolist(), strict=True)


def read_hdf5(path: Path) -> Samples:
    import h5py

    with h5py.File(path) as file:
        if not {"data", "label"} <= file.keys():
            raise ValueError(f"needs arrays named data and label, but has {', '.join(file) or 'none'}")
        return pairs(file["data"][:], file["label"][:])


def read_dat(path: Path) -> Samples:
    return pairs(*unpickle(path))


def read_one(label: int, up_axis: str, path: Path) -> Samples:
    return [(readers.read(path, up_axis), label)]


def lines(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8-sig").split()
    except UnicodeDecodeError:
        raise ValueError(f"{path}: not UTF-8 text") from None


# Official layouts. Each function is asked about one folder, and returns the data sets that lie directly in it.


def shapenet55(folder: Path, names: list[str]) -> list[Source]:
    clouds = [name for name in names if name.endswith(".npy")]
    if not clouds or not all(re.match(r"\d{8}-", name) for name in clouds):
        return []
    nearby = [folder, folder.parent, *folder.parent.glob("ShapeNet-55"), *folder.parent.glob("*/ShapeNet-55")]
    nearby += folder.parent.parent.glob("ShapeNet55-34/ShapeNet-55")
    lists = next(([at / f"{s}.txt" for s in SPLITS] for at in nearby if (at / "train.txt").exists()), [])
    listed = dict(zip(SPLITS, map(lines, lists), strict=True)) if lists else {"train": clouds}
    classes = sorted({name[:8] for split in listed.values() for name in split})
    read = {synset: partial(read_one, i, "y") for i, synset in enumerate(classes)}
    parts = [Part(folder / name, split, read[name[:8]]) for split in listed for name in listed[split]]
    return [Source("shapenet55", folder, classes, parts, lists)]


def modelnet40(folder: Path, names: list[str]) -> list[Source]:
    """The .dat, text or HDF5 release, in that order of preference."""
    lists = [folder / name for name in ("modelnet40_shape_names.txt", "shape_names.txt") if name in names]
    dats = [f"modelnet40_{split}_8192pts_fps.dat" for split in SPLITS]
    texts = [f"modelnet40_{split}.txt" for split in SPLITS]
    hdf5 = [(name, match[1]) for name in names if (match := re.fullmatch(r"ply_data_(train|test)\d+\.h5", name))]
    if not (hdf5 or {*dats, *texts} & {*names}):
        return []
    classes = lines(lists[0]) if lists else MODELNET40
    if {*dats} <= {*names} or ({*dats} & {*names} and not {*texts} <= {*names}):
        parts = [Part(folder / name, split, read_dat) for name, split in zip(dats, SPLITS, strict=True)]
    elif hdf5:
        for split in SPLITS:  # a file that is listed but absent must not go unnoticed
            if f"{split}_files.txt" in names:
                hdf5 += [(Path(line).name, split) for line in lines(folder / f"{split}_files.txt")]
        parts = [Part(folder / name, split, read_hdf5) for name, split in sorted(set(hdf5))]
    else:
        parts, lists = [], lists + [folder / name for name in texts]
        for name, split in zip(texts, SPLITS, strict=True):
            for shape in lines(folder / name):
                if (kind := shape.rpartition("_")[0]) not in classes:
                    raise ValueError(f"{folder / name}: {shape!r} is not <class>_<number> for a known class")
                parts.append(Part(folder / kind / f"{shape}.txt", split, partial(read_one, classes.index(kind), "y")))
    return [Source("modelnet40", folder, classes, parts, lists)]


def scanobjectnn(folder: Path, names: list[str]) -> list[Source]:
    if re.fullmatch(r"split\d(_nobg)?", folder.name):  # the release's other splits, which neither paper uses
        return []
    found = []
    for variant, (home, stem) in VARIANTS.items():
        files = {"train": f"training_{stem}", "test": f"test_{stem}"}
        if home.endswith("_nobg") == folder.name.endswith("_nobg") and {*files.values()} & {*names}:
            parts = [Part(folder / name, split, read_hdf5) for split, name in files.items()]
            found.append(Source(variant, folder, SCANOBJECTNN, parts))
    return found


def walk(root: Path, depth: int) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Folders under `root` with their subfolders and files, sorted, without hidden or system ones."""
    for folder, folders, names in os.walk(root, followlinks=True):
        deeper = len(Path(folder).relative_to(root).parts) < depth
        folders[:] = sorted(name for name in folders if deeper and not name.startswith((".", "__MACOSX")))
        yield Path(folder), folders, sorted(name for name in names if not name.startswith("."))


def official(root: Path) -> dict[str, Source]:
    """The official data sets in or under `root`, by name."""
    if not root.is_dir():
        raise ValueError(f"{root}: no such folder")
    found: dict[str, Source] = {}
    for folder, folders, names in walk(root.resolve(), depth=3):
        sources = [source for layout in (shapenet55, modelnet40, scanobjectnn) for source in layout(folder, names)]
        found = {source.name: source for source in sources} | found
        if sources:
            folders.clear()
    return found


def companion(root: Path | None, name: str) -> Path | None:
    """A folder that goes with ModelNet40 (ModelNetFewshot, modelnet_c), if it lies in or near that set's folder."""
    source = official(root).get("modelnet40") if root else None
    near = [source.root, *source.root.parents[:2]] if source else []
    return next((at / name for at in near if (at / name).is_dir()), None)


def episode(folds: Path, way: int, shot: int, fold: int) -> Source:
    def read(split: str, path: Path) -> Samples:
        return [(cloud, int(np.asarray(label).item())) for cloud, label, _ in unpickle(path)[split]]

    homes = [folds / f"{way}way_{shot}shot", folds / f"{way}way{shot}shot"]
    path = next((home for home in homes if home.is_dir()), homes[0]) / f"{fold}.pkl"
    return Source("episode", path, [str(i) for i in range(way)], [Part(path, s, partial(read, s)) for s in SPLITS])


# A user's own folder


def is_prediction(path: Path) -> bool:
    """Whether predict.py wrote this file, perhaps into the folder that it read."""
    if path.suffix != ".npz" or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return {"files.npy", "features.npy"} <= {*archive.namelist()}


def cloud_files(root: Path) -> list[Path]:
    def wanted(path: Path) -> bool:
        notes = re.fullmatch(r"readme|licen[cs]e|notes?", path.stem.lower())
        return path.suffix.lower() in readers.SUFFIXES and not notes and not is_prediction(path)

    return [folder / name for folder, _, names in walk(root, depth=8) for name in names if wanted(folder / name)]


def own_folder(root: Path, up_axis: str) -> Source:
    """<class>/<train|test>/<file> (or split first), <class>/<file>, or unlabelled files."""
    aliases = {"train": "train", "training": "train", "test": "test", "testing": "test"}
    aliases |= dict.fromkeys(("val", "valid", "validation"), "val")
    placed: dict[tuple[str, str], list[Path]] = defaultdict(list)
    for path in cloud_files(root):
        folders = path.relative_to(root).parts[:-1]
        splits = [aliases[name.lower()] for name in folders if name.lower() in aliases]
        classes = [name for name in folders if name.lower() not in aliases]
        if len(splits) > 1 or len(classes) > 1:
            raise ValueError(f"{path}: does not fit the layout <class>/<train|test>/<file> under {root}")
        placed["".join(classes), "".join(splits)].append(path)
    if len(placed) > 1:  # text beside the class folders is notes and lists, not clouds
        placed["", ""] = [path for path in placed["", ""] if path.suffix.lower() not in (".txt", ".csv")]
    placed = {key: paths for key, paths in placed.items() if paths}
    if not placed:
        raise ValueError(f"{root}: holds neither an official data set nor any {', '.join(readers.SUFFIXES)} file")
    for side, what in (0, "class"), (1, "train or test"):
        if loose := [paths[0] for key, paths in placed.items() if not key[side] and any(k[side] for k in placed)]:
            raise ValueError(f"{loose[0]}: lies outside any {what} folder, unlike the other clouds")

    classes = sorted({name for name, _ in placed if name})
    held_out = "test" if any(split == "test" for _, split in placed) else "val"
    parts = []
    for (name, split), paths in sorted(placed.items()):
        read = partial(read_one, classes.index(name) if name else UNLABELLED, up_axis)
        if name and not split:  # a fifth of each class is held out, chosen by a hash of the file's name
            paths = sorted(paths, key=lambda path: zlib.crc32(path.name.encode(errors="replace")))
            held = max(round(len(paths) / 5), 1) if len(paths) > 1 else 0
            parts += [Part(path, "test" if i < held else "train", read) for i, path in enumerate(paths)]
        else:  # beside a test folder, a validation folder is more training data
            parts += [Part(path, "test" if split == held_out else "train", read) for path in paths]
    return Source(f"folder:{root.resolve().name}", root.resolve(), classes, parts)


def recognise(root: Path, variant: str | None = None, up_axis: str = "auto") -> Source:
    """The one data set that `--data root` means."""
    found = official(root)
    if found and up_axis not in ("auto", "y"):
        raise ValueError(f"{root}: the official data sets are y-up; --up-axis is for your own files")
    if variant and variant not in found:
        raise ValueError(f"{root}: holds no ScanObjectNN {variant} ({'/*'.join(VARIANTS[variant])})")
    if not variant and len(found) > 1 and found.keys() - VARIANTS.keys():
        raise ValueError(f"{root}: holds several data sets ({', '.join(found)}); give --data the folder of one")
    if not found:
        return own_folder(root, up_axis)
    return found[variant or ("obj_bg" if "obj_bg" in found else next(iter(found)))]
