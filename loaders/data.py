"""Data sets as tensors. A source is parsed once into the cache, and again when its files change."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import fps_knn
from fps_knn import InputError
from loaders import copies, layouts, parsing, readers, sources, synthetic
from loaders.cache import cached, digest
from loaders.columns import Columns
from loaders.sources import AS_STORED, Reading

PER_CLOUD = ("starts", "sizes", "labels", "extents", "marks", "objects")  # of a Dataset, besides any boxes


class Description(TypedDict, total=False):
    """What a run's settings say of its data."""

    name: str
    fingerprint: str  # of the contents
    train: int  # clouds
    test: int
    official: bool  # a set of the papers, at its full size
    left_out: int  # test clouds that were not scored, since they or their copies were trained on


class Memory(NamedTuple):
    """What the checkpoints that a run builds on have trained on."""

    marks: Tensor = torch.empty(0, len(copies.FREQUENCIES))
    unrecorded: tuple[Description, ...] = ()  # sets whose clouds are not known


NOTHING = Memory()


@dataclass(frozen=True)
class Dataset:
    """Its clouds are the training split, then the test split. A subset shares `rows` with its set."""

    name: str
    classes: list[str]
    rows: Tensor  # (all points, 3), cloud after cloud; a fourth column holds part labels
    starts: Tensor  # (clouds,): each one's first row
    sizes: Tensor  # (clouds,): and how many it has
    labels: Tensor  # (clouds,)
    extents: Tensor  # (clouds, 3): length, height and width, in the file's units
    marks: Tensor  # (clouds, 8): see `copies.mark`
    objects: Tensor  # (clouds,): a number that the copies of an object share
    boxes: Tensor | None  # (clouds, most, 7): centre, size and class, which is -1 in padding
    width: int  # points of the largest cloud
    train_size: int
    fingerprint: str  # of the contents
    normalized: bool = True
    reading: Reading = AS_STORED
    key: str = ""  # of `rows` in the cache
    memory: Memory = NOTHING
    left_out: int = 0
    unlabelled: Dataset | None = None  # for pre-training only
    by_name: Dataset | None = None  # a folder without a split of its own, as release 0.2.0 split it

    @property
    def train(self) -> slice:
        return slice(self.train_size)

    @property
    def test(self) -> slice:
        return slice(self.train_size, None)

    @property
    def test_size(self) -> int:
        return len(self.labels) - self.train_size

    @property
    def smallest(self) -> int:
        return int(self.sizes.min())

    @property
    def packed(self) -> bool:
        """Whether `rows` holds clouds of one size in order, so that `points` takes no memory."""
        return self.smallest == self.width and torch.equal(self.starts, torch.arange(len(self.starts)) * self.width)

    def clouds(self, index: Tensor, width: int | None = None) -> Tensor:
        """(len(index), width, channels), where a smaller cloud repeats its points."""
        return self.rows[self.starts[index, None] + torch.arange(width or self.width) % self.sizes[index, None]]

    @cached_property
    def padded(self) -> Tensor:
        """All `clouds` at once."""
        shape = len(self.labels), self.width, self.rows.shape[1]
        if self.packed:
            return self.rows[: len(self.labels) * self.width].view(shape)
        padded = torch.empty(shape)
        for index in torch.arange(len(padded)).split(256):
            padded[index] = self.clouds(index)
        return padded

    @property
    def points(self) -> Tensor:
        """(clouds, width, 3)"""
        return self.padded[..., :3]

    @property
    def parts(self) -> Tensor | None:
        """(clouds, width): each point's part label, as in the files."""
        return self.padded[..., 3] if self.rows.shape[1] == 4 else None

    def with_points(self, points: Tensor) -> Dataset:
        """The same objects as other points, (clouds, n, 3)."""
        clouds, n, _ = points.shape
        starts, sizes = torch.arange(clouds) * n, torch.full((clouds,), n)
        return replace(self, rows=points.reshape(-1, 3), starts=starts, sizes=sizes, width=n, unlabelled=None)

    @property
    def official(self) -> bool:
        if self.name == "scannet_frames":
            return self.train_size > 18_000  # the count varies with the extractor
        return (self.train_size, self.test_size + self.left_out) in layouts.OFFICIAL_SIZES.get(self.name, [])

    def describe(self) -> Description:
        description = Description(name=self.name, fingerprint=self.fingerprint, train=self.train_size)
        description["test"] = self.test_size + self.left_out if self.official else self.test_size
        description["official"] = self.official
        if self.left_out:
            description["left_out"] = self.left_out
        return description

    def subset(self, train: Tensor, test: Tensor, tag: str) -> Dataset:
        index = torch.cat([train, test])
        chosen = {name: getattr(self, name)[index] for name in (*PER_CLOUD, "boxes") if getattr(self, name) is not None}
        fingerprint = digest(self.fingerprint, tag)
        return replace(self, **chosen, train_size=len(train), fingerprint=fingerprint, left_out=0, by_name=None)

    def holdout(self) -> Dataset:
        """The training split alone, with a validation part of it in the test split's place."""
        held = validation_mask(self.labels[self.train])
        return self.subset((~held).nonzero()[:, 0], held.nonzero()[:, 0], "holdout")

    def unseen(self) -> Dataset:
        """Without the test clouds that are copies of a training cloud, or of one in its `memory`."""
        seen = copies.among(self.marks, self.memory.marks)
        seen[self.train] = True
        index = torch.arange(len(seen))
        test = index[~torch.isin(self.objects, self.objects[seen])]
        if len(test) == self.test_size:
            return self
        rest = replace(self.subset(index[self.train], test, str(test.tolist())), left_out=self.test_size - len(test))
        return replace(rest, fingerprint=self.fingerprint) if self.official else rest  # it stays the benchmark

    def pretraining(self) -> Dataset:
        """The set whose training split is what pre-training reads: with the unlabelled clouds that copy no test one."""
        if self.unlabelled is None:
            return self
        extra = self.unlabelled.apart_from(self)
        both = {name: torch.cat([getattr(extra, name), getattr(self, name)]) for name in PER_CLOUD}
        size, width = self.train_size + extra.train_size, max(self.width, extra.width)
        fingerprint = digest(self.fingerprint, extra.fingerprint)
        return replace(self, **both, width=width, train_size=size, fingerprint=fingerprint, unlabelled=None)  # type: ignore[arg-type]

    def apart_from(self, other: Dataset) -> Dataset:
        """As a training split, the clouds that are no copy of a test cloud of `other`, a subset of the same set."""
        kept = (~torch.isin(self.objects, other.objects[other.test])).nonzero()[:, 0]
        return self.subset(kept, kept[:0], "apart")

    def require_labels(self) -> None:
        if len(self.labels[self.train].unique()) < 2 or not self.test_size:
            raise InputError(f"{self.name}: classification needs two classes, and test clouds that copy no other")
        if unseen := {*self.labels[self.test].tolist()} - {*self.labels[self.train].tolist()}:
            raise InputError(f"{self.name}: class {self.classes[min(unseen)]!r} has test clouds but no training cloud")


def validation_mask(labels: Tensor) -> Tensor:
    """A fixed, stratified fifth of the samples; every class keeps at least one for training."""
    held, generator = torch.zeros_like(labels, dtype=torch.bool), torch.Generator().manual_seed(0)
    for label in labels.unique():
        members = (labels == label).nonzero()[:, 0]
        count = max(len(members) // 5, min(len(members) - 1, 1))
        held[members[torch.randperm(len(members), generator=generator)[:count]]] = True
    return held


# Loading


def assemble(source: sources.Source, rows: Tensor, facts: parsing.Facts, key: str = "") -> Dataset:
    """Every cloud of a source, with the unlabelled ones still at the end."""
    scenes = [label for label in facts["labels"] if isinstance(label, list)]
    most = max([1, *map(len, scenes)])
    padded_boxes = [boxes + [[0, 0, 0, 1, 1, 1, -1]] * (most - len(boxes)) for boxes in scenes]
    sizes = torch.tensor(facts["sizes"])
    return Dataset(
        source.name,
        source.classes,
        rows.view(-1, source.channels),
        starts=sizes.cumsum(0) - sizes,
        sizes=sizes,
        labels=torch.tensor([sources.UNLABELLED] * len(scenes) or facts["labels"]),
        extents=torch.tensor(facts["extents"]),
        marks=torch.tensor(facts["marks"]),
        objects=torch.tensor(facts["objects"]),
        boxes=torch.tensor(padded_boxes).float() if scenes else None,
        width=max(facts["sizes"]),
        train_size=facts["splits"].count("train"),
        fingerprint=facts["fingerprint"],
        normalized=source.normalized,
        reading=source.reading,
        key=key,
    )


def from_source(source: sources.Source) -> Dataset:
    files = [part.path for part in source.parts] + source.lists
    key = digest(source.root, source.name, source.reading.up_axis, *source.reading.columns or (), source.reading.points)
    rows, facts = cached(key, parsing.signature(files, source.classes), partial(parsing.parse, source))
    whole, checksums = assemble(source, rows, facts, key), torch.tensor(facts["checksums"])

    def take(train: Tensor, test: Tensor) -> Dataset:
        """A subset, with a fingerprint of its own clouds."""
        index = torch.cat([train, test])
        fingerprint = digest(checksums[index].tolist(), whole.labels[index].tolist(), len(train), source.classes)
        return replace(whole.subset(train, test, ""), fingerprint=fingerprint, width=int(whole.sizes[index].max()))

    counts = [facts["splits"].count(split) for split in ("train", "test", "unlabelled")]
    train, test, unlabelled = torch.arange(len(checksums)).split(counts)

    def with_unlabelled(dataset: Dataset) -> Dataset:
        extra = take(unlabelled, unlabelled[:0]).apart_from(dataset) if len(unlabelled) else None
        return replace(dataset, unlabelled=extra)

    as_listed = with_unlabelled(replace(take(train, test), fingerprint=facts["fingerprint"]))
    if not source.split_by_content:
        return as_listed
    # In an order that no file's name decides: by class, then by checksum.
    index = torch.cat([train, test])
    index = index[np.lexsort((checksums[index], whole.labels[index]))]
    held = copies.held_out(whole.marks[index], whole.objects[index], whole.labels[index])
    return with_unlabelled(replace(take(index[~held], index[held]), by_name=as_listed))


def describe_clouds(
    clouds: np.ndarray, labels: list[sources.Label], train_size: int, fingerprint: str
) -> parsing.Facts:
    """Of distinct clouds (clouds, n, 3, or 4 with parts)."""
    return parsing.Facts(
        sizes=[clouds.shape[1]] * len(clouds),
        labels=labels,
        extents=[readers.extents_of(cloud[:, :3].T).tolist() for cloud in clouds],
        marks=[copies.mark(cloud[:, :3]).tolist() for cloud in clouds],
        objects=list(range(len(clouds))),
        checksums=[],
        splits=["train"] * train_size + ["test"] * (len(clouds) - train_size),
        fingerprint=fingerprint,
    )


def of_clouds(
    name: str, classes: list[str], clouds: Tensor, labels: list[sources.Label], train_size: int, fingerprint: str
) -> Dataset:
    """A set of clouds that are used as they are."""
    source = sources.Source(name, Path(), classes, [], channels=clouds.shape[2])
    return assemble(source, clouds, describe_clouds(clouds.numpy(), labels, train_size, fingerprint))


def built_in(scenes: bool) -> Dataset:
    name, classes = ("built-in rooms", synthetic.FURNITURE) if scenes else ("built-in shapes", synthetic.SHAPES)
    make, splits = (synthetic.rooms, synthetic.ROOM_SPLITS) if scenes else (synthetic.shapes, synthetic.SHAPE_SPLITS)
    fingerprint, channels = digest(synthetic.VERSION, name, splits), 3 if scenes else 4

    def build(file: IO[bytes]) -> parsing.Facts:
        clouds, labels = make(sum(splits))
        placed = [readers.place(cloud, not scenes, channels=channels, clean=False) for cloud in clouds]
        array = np.stack([cloud.points for cloud in placed])
        file.write(array.tobytes())
        facts = describe_clouds(array, labels, splits[0], fingerprint)
        facts["extents"] = [cloud.extents.tolist() for cloud in placed]
        return facts

    source = sources.Source(name, Path(), list(classes), [], channels=channels)
    whole = replace(assemble(source, *cached(fingerprint, str(parsing.VERSION), build)), normalized=not scenes)
    train, unlabelled, test = torch.arange(sum(splits)).split(splits)
    whole.labels[unlabelled] = sources.UNLABELLED
    extra = whole.subset(unlabelled, unlabelled[:0], "unlabelled") if len(unlabelled) else None
    return replace(whole.subset(train, test, "labelled"), unlabelled=extra)


def load(
    root: Path | None,
    variant: str | None = None,
    up_axis: str = "auto",
    scenes: bool = False,
    columns: Columns | None = None,
    points: int = 0,
    inherited: Reading = AS_STORED,
) -> Dataset:
    """The data set in a folder; or with None the built-in shapes, or the built-in rooms if `scenes`.

    A model will draw `points` from each cloud. `inherited` is how its checkpoint's files were read.
    """
    if root is None:
        return built_in(scenes)
    given = Reading(up_axis, columns, points=points if points > readers.MESH_POINTS else 0)
    return from_source(layouts.recognise(Path(root), variant, given, inherited, scenes))


# Point counts


def to_count(points: Tensor, count: int) -> Tensor:
    """(b, n, 3) -> (b, count, 3) by FPS, repeating points only when too few are distinct. n = count keeps the order."""
    if points.shape[1] == count:
        return points
    index = fps_knn.fps(points, count)
    distinct = index != 0
    distinct[:, 0] = True
    return fps_knn.gather(points, index.gather(1, fps_knn.cycle_kept(distinct, count)))


def at_count(dataset: Dataset, count: int, device: torch.device) -> Tensor:
    """`to_count` of a whole data set, computed once and cached."""

    def sample(index: Tensor) -> Tensor:
        width = min(max(int(dataset.sizes[index].max()), count + 1), dataset.width)  # FPS skips repeats anyway
        return to_count(dataset.clouds(index, width)[..., :3].to(device), count).cpu()

    def batches() -> Iterator[Tensor]:
        indices = torch.arange(len(dataset.labels)).split(256)
        return map(sample, tqdm(indices, "sampling", leave=False, disable=None, delay=1))

    def build(file: IO[bytes]) -> dict[str, int]:
        for batch in batches():
            file.write(batch.numpy().tobytes())
        return {}

    if dataset.width == count:
        return dataset.points
    stored = int(dataset.sizes.sum())
    if stored * count < 10**8 or stored < len(dataset.labels) * count:  # quick, or larger than the set itself
        return torch.cat([*batches()])
    key = f"{dataset.key or digest(dataset.name)}-{digest(dataset.fingerprint, dataset.starts.tolist(), count)}"
    return cached(key, str(parsing.VERSION), build)[0].view(-1, count, 3)
