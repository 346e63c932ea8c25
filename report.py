"""Collect the finished runs under a folder into its report.md, and print the results.

python report.py runs/paper

A figure stands beside a paper's only if it came from the paper's recipe on the official data.
"""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import cli
import layouts
import runs
import tables

Result = dict[str, Any]
ASKED = "tables.json"  # the tables that reproduce.py ran in a folder
METHODS = {"rae": "Point-RAE", "dae": "Point-DAE", "mae": "Point-MAE", "supervised": "Supervised"}
STAGES = {  # the kind of table, and the headline column
    "probe": ("classification", "Linear SVM", "accuracy"),
    "finetune": ("classification", "Fine-tuned", "accuracy"),
    "robustness": ("robustness", "Accuracy", "accuracy"),
    "saliency": ("saliency", "Linear head", "accuracy"),
    "fewshot": ("few-shot", "", ""),
    "segment": ("part segmentation", "Instance mIoU", "instance_miou"),
    "detect": ("detection", "AP25", "ap25"),
}
EXTRAS = {
    "voting_accuracy": "With voting",
    "mce": "mCE",
    "saliency_cd": "CD",
    "class_miou": "Class mIoU",
    "ap50": "AP50",
}
DETAILS = {
    "category_miou": "mIoU by category",
    "class_ap25": "AP25 by class",
    "class_ap50": "AP50 by class",
    "ce": "CE by corruption",
}
NOTE = (
    "Scores are in percent, at the last epoch. ± is the standard deviation over seeds, with their count in brackets; "
    "for a single seed's few-shot result it is over the folds.\n"
    "\\* Picked on the test set, as the papers' figures are, and so optimistic."
)


def collect(root: Path) -> list[Result]:
    if not root.is_dir():
        raise ValueError(f"{root}: no such folder")
    results = []
    for path in sorted(root.rglob("result.json")):
        result = runs.read_json(path)
        if not (isinstance(result, dict) and result.get("format") == runs.FORMAT and "stage" in result):
            raise ValueError(f"{path}: not a result that this release of point-ssl can read")
        results.append(result)
    if not results:
        raise ValueError(f"{root}: holds no finished run")
    return results


def caveats(result: Result) -> list[str]:
    """Why a result, or anything that it was built on, is not the papers' experiment."""
    found = [] if result["preset"] == "paper" else [f"{result['preset']} preset"]
    if result["stage"] == "convert":
        return ["imported weights"]
    if not result["data"]["official"]:
        found.append(f"substitute data ({result['data']['name']})")
    elif result["stage"] in ("dvae", "pretrain") and result["data"]["name"] not in ("shapenet55", "scannet_frames"):
        found.append(f"pre-trained on {result['data']['name']}")
    if result["stage"] == "dvae" and result["changes"]:
        found.append("another tokenizer")
    if result.get("folds") == "seeded" and result["data"]["name"] == "modelnet40":
        found.append("seeded folds")
    found += ["not the HDF5 release"] * (result.get("release") == "other")
    found += ["generated corruptions"] * (result.get("corruptions") == "generated")
    found += ["validation split"] * result.get("holdout", False) + ["unfinished"] * (result.get("finished") is False)
    for origin in filter(None, (result.get("checkpoint"), result.get("tokenizer"))):
        found += caveats(origin)
    return list(dict.fromkeys(found))


def escape(text: object) -> str:
    """Names from users' folders and flags stay text in Markdown."""
    return re.sub(r"([\\`*\[\]<>|&#~]|(?<!\w)_|_(?!\w))", r"\\\1", re.sub(r"[\x00-\x1f\x7f]", " ", str(text)))


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    grid = [header, *rows]
    widths = [max(3, *(len(row[i]) for row in grid)) for i in range(len(header))]
    grid.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in grid)


def value(result: Result, metric: str) -> Any:
    found: Any = result
    for key in metric.split("/", 1 if metric.partition("/")[0] in DETAILS else -1):
        found = found.get(key) if isinstance(found, dict) else None
    return found


def summary(results: list[Result], metric: str) -> str:
    """Mean ± std over seeds."""
    by_seed = {
        (result["seed"], value(result, "checkpoint/fingerprint")): result
        for result in results
        if value(result, metric) is not None
    }
    values = [value(result, metric) for result in by_seed.values()]
    if not values:
        return ""
    digits = 1 if re.search(r"accuracy|miou|ap25|ap50", metric) else 3
    mean = f"{statistics.fmean(values):.{digits}f}"
    if len(values) > 1:
        return f"{mean} ± {statistics.stdev(values):.{digits}f} ({len(values)})"
    folds = metric.startswith("few_shot") and metric.endswith("/accuracy")
    return f"{mean} ± {value(results[-1], metric.replace('accuracy', 'std')):.1f}" if folds else mean


# Every run


def spelt_changes(changes: dict[str, Any]) -> str:
    return "".join(f" {cli.dashed(name)} {escape(cli.spelt(setting))}" for name, setting in changes.items())


def model_name(result: Result) -> str:
    if not (origin := result["checkpoint"]):
        return f"{result['encoder']}, from scratch ({result['recipe']} recipe)"
    name = (
        f"{result['encoder']}, {METHODS.get(origin.get('method'), origin['stage'])}{spelt_changes(origin['changes'])}"
    )
    if origin["stage"] == "convert":
        name += f" (imported {origin['data']['fingerprint'][:6]})"
    if (origin.get("tokenizer") or {}).get("changes"):
        name += f", tokenizer{spelt_changes(origin['tokenizer']['changes'])}"
    return name + (
        f" ({result['recipe']} recipe)" if (result["recipe"] == "rae") != (origin.get("method") == "rae") else ""
    )


def columns(result: Result) -> dict[str, str]:
    """Headings and the metrics under them."""
    details = spelt_changes(result["changes"])
    if result["stage"] == "fewshot":
        kinds = {"": "accuracy", ", best epoch*": "best_epoch_accuracy"}
        return {
            f"{name}{details}{kind}": f"few_shot/{name}/{key}"
            for kind, key in kinds.items()
            for name in result["few_shot"]
        }
    _, name, metric = STAGES[result["stage"]]
    details = (f" ({result['setting']})" if "setting" in result else "") + details
    named = {metric: name, **EXTRAS, f"best_epoch_{metric}": "Best epoch*"}
    return {heading + details: key for key, heading in named.items() if result.get(key) is not None}


def overview(results: list[Result]) -> list[str]:
    """A table for each data set and kind of run: models down, evaluations across."""
    groups: dict[tuple, list[Result]] = defaultdict(list)
    for result in results:
        if result["stage"] in STAGES:
            kind = STAGES[result["stage"]][0]
            groups[result["data"]["name"], result["data"]["fingerprint"], result["preset"], kind].append(result)
    blocks = []
    for (name, _, preset, kind), members in sorted(groups.items()):
        members.sort(key=lambda result: (list(STAGES).index(result["stage"]), len(result["changes"])))
        headings = {heading: metric for result in members for heading, metric in columns(result).items()}
        shared = [reason for reason in caveats(members[0]) if all(reason in caveats(result) for result in members)]
        cells: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
        for result in members:
            own = [reason for reason in caveats(result) if reason not in shared]
            for heading in columns(result):
                cells[model_name(result) + "".join(f"; {escape(reason)}" for reason in own)][heading].append(result)
        blocks.append(f"## {escape(name)}: {kind}, {preset} preset")
        if shared:
            blocks.append(f"Not comparable with the papers: {escape(', '.join(shared))}.")
        if any(result["changes"] or (result["checkpoint"] or {}).get("changes") for result in members):
            blocks.append("A row or column that names flags is not comparable with a paper's default recipe.")
        best = [heading for heading in headings if kind == "few-shot" and heading.endswith("*")]
        for part in filter(None, ([heading for heading in headings if heading not in best], best)):
            rows = ([model, *(summary(cells[model][h], headings[h]) for h in part)] for model in sorted(cells))
            blocks.append(markdown(["Model", *part], rows))
    return blocks


def breakdowns(results: list[Result]) -> list[str]:
    """Categories, classes or corruptions down, and models across."""
    blocks = []
    for key, title in DETAILS.items():
        groups: dict[tuple, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
        for result in results:
            if key in result:
                group = result["data"]["name"], result["data"]["fingerprint"], ", ".join(caveats(result))
                groups[group][model_name(result) + spelt_changes(result["changes"])].append(result)
        for (name, _, reasons), by_model in groups.items():
            labels = dict.fromkeys(label for found in by_model.values() for label in found[0][key])
            rows = (
                [escape(label), *(summary(found, f"{key}/{label}") for found in by_model.values())] for label in labels
            )
            blocks += [
                f"## {escape(name)}: {title}",
                *[f"Not comparable with the papers: {escape(reasons)}."] * bool(reasons),
            ]
            blocks.append(markdown(["", *by_model], rows))
    return blocks


def training(results: list[Result]) -> list[str]:
    rows = []
    for result in results:
        if result["stage"] in ("dvae", "pretrain"):
            name = f"{result['encoder']}, {METHODS[result['method']]}" if "method" in result else "tokenizer"
            health = {key: result[key] for key in ("feature_spread", "codes_used", "code_confidence") if key in result}
            figures = f"{result['loss']:.4f}", ", ".join(f"{key} {figure:.3g}" for key, figure in health.items())
            place = f"{escape(result['data']['name'])}, {result['preset']}, seed {result['seed']}"
            rows.append([name + spelt_changes(result["changes"]), place, *figures, f"{result['seconds']:.0f}"])
    return ["## Pre-training", markdown(["Model", "Run", "Final loss", "Health", "Seconds"], rows)] if rows else []


# The papers' tables


def follows(result: Result, flags: dict[str, str]) -> bool:
    """Whether a run has these settings and otherwise its preset's."""
    settings = result | result.get("config", {})
    agree = all(name in settings and cli.spelt(settings[name]) == wanted for name, wanted in flags.items())
    return agree and result["changes"].keys() <= flags.keys()


def fills(result: Result, cell: tables.Cell) -> bool:
    if result["stage"] != cell.stage:
        return False
    pre, post = cell.pretraining(result["preset"]), tables.as_dict(cell.post)
    if cell.stage == "pretrain":
        return follows(result, pre)
    post = {"recipe": "rae" if pre["method"] == "rae" else "dae", "encoder": pre["encoder"]} | post
    if cell.stage == "robustness":
        post = {"setting": "corruptions"} | post
    name, origin = result["data"]["name"], result["checkpoint"]
    if (name != cell.data and name in layouts.OFFICIAL_SIZES) or not follows(result, post):
        return False
    return not origin if cell.scratch else bool(origin) and follows(origin, pre)


def paper_table(table: tables.Table, results: list[Result], asked: bool) -> list[str]:
    """Comparable runs share their cell with the paper's figure. Any others get a labelled table of their own."""
    cells = [(*cell, [result for result in results if fills(result, cell[2])]) for cell in table.cells()]
    if not asked and all(caveats(result) for *_, found in cells for result in found):
        return []

    def lay_out(texts: list[str]) -> str:
        rows = ([row[0], *texts[i * len(table.columns) :][: len(table.columns)]] for i, row in enumerate(table.rows))
        return markdown(["", *table.columns], rows)

    blocks, paper, ours = [f"## {table.title}"], [], []
    for *_, cell, figure, found in cells:
        ours.append(summary([result for result in found if not caveats(result)], cell.metric))
        paper.append("" if figure is None else f"{figure:g}")
    if any(ours):
        both = [f"{mine or 'not run'} / {theirs or 'none'}" for mine, theirs in zip(ours, paper, strict=True)]
        blocks += ["Ours / the paper's.", lay_out(both)]

    def kind(result: Result) -> tuple[str, ...]:
        return tuple(reason for reason in caveats(result) if not reason.startswith("pre-trained"))

    others = [result for *_, found in cells for result in found if caveats(result)]
    for reasons in dict.fromkeys(map(kind, others)):
        alike = [result for result in others if kind(result) == reasons]
        label = ", ".join(dict.fromkeys(reason for result in alike for reason in caveats(result)))
        texts = [summary([result for result in found if result in alike], cell.metric) for *_, cell, _, found in cells]
        blocks += [f"Ours, **not comparable** with the paper: {escape(label)}.", lay_out(texts)]
    if not any(ours) and any(paper):
        blocks += ["The paper's, from its full recipe on the official data.", lay_out(paper)]
    return blocks


@cli.command
def main(argv: cli.Argv = None) -> None:
    flags = cli.parser(__doc__)
    flags.add_argument("runs", type=Path, help="a folder with RUN folders anywhere under it")
    flags.add_argument("--tables", nargs="+", choices=tables.TABLES, default=[], metavar="TABLE", help="print these")
    args = flags.parse_args(argv)
    asked = {*args.tables, *(runs.read_json(args.runs / ASKED) if (args.runs / ASKED).exists() else [])}
    only_pictures = asked and not any(tables.TABLES[name].rows for name in asked)
    results = [] if only_pictures and not any(args.runs.rglob("result.json")) else collect(args.runs)
    laid_out = {name: paper_table(table, results, name in asked) for name, table in tables.TABLES.items()}
    for name, blocks in laid_out.items():
        if blocks and (args.runs / f"{name}.png").exists():
            blocks.append(f"![{tables.TABLES[name].title}]({name}.png)")
    main_tables = overview(results)
    machines = sorted({f"{result['device']}, {result['precision']}" for result in results if "device" in result})
    page = ["# Results", NOTE, f"Hardware: {escape('; '.join(machines))}.", *main_tables]
    page += [*breakdowns(results), *training(results)]
    page += [block for blocks in laid_out.values() for block in blocks]
    runs.write_text(args.runs / "report.md", "\n\n".join(page) + "\n")
    shown = [block for name in args.tables for block in laid_out[name]] or main_tables or training(results)
    print("\n\n".join([f"Wrote {args.runs / 'report.md'}", NOTE.replace("\\", ""), *shown]))


if __name__ == "__main__":
    main()
