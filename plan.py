"""Check the data and the ViT weights before any training, and say which stages can run.

python plan.py --data data

The plan goes to stderr. Stdout gets it as shell assignments, for run_all.sh.
"""

from __future__ import annotations

import itertools
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

import cli
import data
import dvae
import engine
import fewshot
import layouts
import vit

BENCHMARKS = ("modelnet40", *layouts.VARIANTS)


class Place(NamedTuple):
    """A data set, and the flags with which a stage finds it."""

    dataset: data.Dataset
    root: Path | None
    variant: str | None = None

    @property
    def flags(self) -> list[str]:
        return [f"--data={self.root}"] * bool(self.root) + [f"--variant={self.variant}"] * bool(self.variant)


def survey(root: Path | None, preset: str, up_axis: str = "auto") -> dict[str, Place]:
    """Read every official data set under `root`; or else `root` as one set, named `own`; or the built-in `demo`."""
    if root is None and preset != "demo":
        raise ValueError(f"--preset {preset} needs --data; docs/data.md says where to get the data sets")
    found = layouts.official(root) if root else {}
    if not found or up_axis not in ("auto", "y"):
        return {"own" if root else "demo": Place(data.load(root, None, up_axis), root)}
    order = [name for name in ("shapenet55", *BENCHMARKS) if name in found]
    variants = {name: name for name in layouts.VARIANTS}
    return {name: Place(data.from_source(found[name]), found[name].root, variants.get(name)) for name in order}


def pretraining_place(places: dict[str, Place]) -> Place:
    """ShapeNet55, or else the first set, of which pretrain.py reads the training split."""
    return next(iter(places.values()))


def labelled(places: dict[str, Place]) -> dict[str, Place]:
    usable = {name: place for name, place in places.items() if name != "shapenet55" and place.dataset.classes}
    for place in usable.values():
        place.dataset.require_labels()
    return usable


def has_few_shot(name: str, place: Place) -> bool:
    if name == "modelnet40" and (folds := layouts.companion(place.root, "ModelNetFewshot")):
        fewshot.official_episodes(folds, list(itertools.product(fewshot.WAYS, fewshot.SHOTS, range(fewshot.FOLDS))))
        return True
    return name not in ("obj_only", "pb_t50_rs") and bool(fewshot.feasible(place.dataset))


@cli.command
def main(argv: cli.Argv = None) -> None:
    flags = cli.parser(__doc__)
    flags.add_argument("--data", type=Path, help="a folder of official data sets, or one folder of clouds")
    flags.add_argument("--preset", choices=cli.PRESETS, default="paper", help="model sizes and training length")
    flags.add_argument("--vit", help="the tokenizer's ViT (default: the preset's); none skips the check")
    cli.add_up_axis(flags)
    args = flags.parse_args(argv)
    places = survey(args.data, args.preset, args.up_axis)
    source, sets = pretraining_place(places), labelled(places)
    few_shot = [name for name, place in sets.items() if has_few_shot(name, place)]
    image_model = args.vit or dvae.Recipe(**dvae.SCHEDULES[args.preset]).vit
    if image_model != "none":
        vit.load(image_model)

    hardware = engine.Hardware().describe()
    plan = [
        f"Preset {args.preset} on {hardware['device']}, {hardware['precision']}; the tokenizer's ViT: {image_model}"
    ]
    plan += [
        f"  pre-training on {source.dataset.name}" + (", its training split" if "shapenet55" not in places else "")
    ]
    for name, (dataset, *_) in sets.items():
        stages = "SVM, fine-tuning" + (", few-shot" if name in few_shot else " (no few-shot)")
        plan += [f"  {stages} on {dataset.name}: {dataset.train_size} training and {dataset.test_size} test clouds"]
    if not sets:
        plan += ["  no evaluation, for lack of labelled data"]
    if missing := [name for name in ("shapenet55", *BENCHMARKS) if name not in places]:
        plan += [f"  not run, for lack of data: the papers' stages on {', '.join(missing)} (docs/data.md)"]
    if args.preset == "paper" and hardware["device"].startswith("CPU"):
        plan += ["  There is no GPU, and the paper's recipe is far too long for a CPU: consider --preset small."]
    print("\n".join(plan), file=sys.stderr)

    arrays = {"pretraining_data": source.flags, "sets": list(sets), "few_shot_sets": few_shot}
    arrays |= {f"data_{name}": place.flags for name, place in sets.items()}
    print("\n".join(f"{name}=({shlex.join(words)})" for name, words in arrays.items()))


if __name__ == "__main__":
    main()
