"""The flags of run_all.sh. Run as a script it only checks them, before torch is installed, so it imports none."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

ABOUT = """Pre-train Point-RAE and Point-DAE, and score each beside its from-scratch baseline.
Run it again to go on: finished stages are skipped, an unfinished one resumes, and a failed one is retried.
Set PYTHON to use your own interpreter instead of .venv."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(f"error: {message}; see --help")


def folder(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("needs a value")
    return Path(text)


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    flags = Parser("bash run_all.sh", description=ABOUT, allow_abbrev=False)
    add = flags.add_argument
    add("--data", type=folder, help="a folder of official sets, or one of clouds (default: ./data; else the demo)")
    add("--out", type=folder, help="where runs and the report go (default: runs/<preset>)")
    add("--preset", metavar="demo|small|fast|paper", help="default: paper, or demo if there is no data")
    add("--seeds", type=int, default=1, metavar="N", help="repeat everything with seeds 0 to N-1 (default: 1)")
    text = "default: %(default)s; there are also mae and rae-points"
    add("--models", default="rae,dae,dgcnn,detr", metavar="LIST", help=text)
    text = "run the stages that match, such as '*/probe-*', and what they need; may be repeated"
    add("--only", action="append", default=[], metavar="PATTERN", help=text)
    text = "flags for the stages that match, such as 'dae-dgcnn/pretrain --batch-size 64'; may be repeated"
    add("--extra", action="append", default=[], type=shlex.split, metavar="'PATTERN FLAGS'", help=text)
    add("--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--vit", metavar="NAME|FOLDER|none", help="the tokenizer's image ViT (default: the preset's)")
    add("--up-axis", choices=("auto", "x", "y", "z"), default="auto", help="the axis that points up in your own files")
    add("--columns", nargs=3, metavar=("X", "Y", "Z"), help="of your own tables: header names, or numbers from 1")
    add("--gpu", action="store_true", help="make .venv for a GPU, a V100 included, though this machine has none")
    mode = flags.add_mutually_exclusive_group().add_argument
    mode("--dry-run", action="store_true", help="train nothing; list each stage with its state and its time")
    mode("--prepare", action="store_true", help="install, cache the data, fetch the ViT and stop")
    args = flags.parse_args(argv)
    if args.seeds < 1:
        flags.error("--seeds must be at least 1")
    if any(len(rule) < 2 for rule in args.extra):
        flags.error("--extra needs a pattern and flags, in one pair of quotes")
    return args


if __name__ == "__main__":
    parse()
