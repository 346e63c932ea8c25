"""What run_all.sh does with its list: check the data, run each stage in turn, go on after a failure, and report."""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import signal
import sys
import sysconfig
import time
from pathlib import Path

from fps_knn import InputError
from harness import cli, inputs, options, plan, presets, processes, progress, runs, vit
from harness.hardware import Hardware
from harness.plan import Stage
from loaders import files

TITLES = {"shapes": "pre-training", "scenes": "pre-training the detector", "classification": "SVM and fine-tuning"}
MISTYPED_FLAG = 2  # argparse's exit code
DEMO_REPORTS = 0.03  # the share of the demo's time that may go to rewriting the report


def settle_defaults(args: argparse.Namespace, models: list[str]) -> None:
    if not {*args.models.split(",")} <= {*models}:
        raise InputError(f"--models {args.models}: choose from {', '.join(models)}")
    if args.preset not in (None, *presets.NAMES):
        raise InputError(f"--preset {args.preset}: choose from {', '.join(presets.NAMES)}")
    if args.data is None and args.preset != "demo" and any(Path().glob("data/[!.]*")):
        args.data = Path("data")
    if args.data is None and args.preset is None:
        print(
            "No data in ./data and no --data, so this is the demo, on built-in shapes. For real data see docs/data.md."
        )
        args.preset = "demo"
    args.preset = args.preset or "paper"
    args.out = args.out or Path("runs") / args.preset
    if args.data:
        inputs.check_apart(args.data, args.out)


def fetch_vits(stages: list[Stage], preset: str) -> None:
    usual = presets.values(preset, "dvae").get("vit", vit.PAPER_VIT)
    waiting = [stage for stage in stages if stage.script == "dvae.py" and not progress.finished(stage)]
    for name in {plan.value_of("--vit", progress.kept_flags(stage) + stage.extra, usual) for stage in waiting}:
        if name != "none":
            vit.load(name)


def describe_data(places: plan.Places) -> None:
    for job, names in plan.roles(places).items():
        sets = [places[name].dataset for name in names]
        if job in ("shapes", "scenes"):
            sets = [found.pretraining() for found in sets]
        details = ", ".join(f"{found.name} ({found.train_size} training, {found.test_size} test)" for found in sets)
        print(f"  {TITLES.get(job, job)}: {details or 'not run, for lack of data'}", file=sys.stderr)
    if missing := [name for name in plan.OFFICIAL if name not in places]:
        print(
            f"  Of the papers' data sets, these are absent: {', '.join(missing)} (see docs/data.md).", file=sys.stderr
        )


def describe_hardware(hardware: Hardware, preset: str) -> str:
    lines = [f"Preset {preset} on {hardware.describe()['device']}, {hardware.precision}"]
    slow = "so Triton cannot build its kernels, and FPS takes the slower torch path"
    if hardware.device.type == "cpu":
        if presets.full_size(preset):
            lines.append("This preset is far too long for a CPU: consider --preset small.")
    elif not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        lines.append(f"There is no C compiler (gcc or clang), {slow}.")
    elif not Path(sysconfig.get_path("include"), "Python.h").exists():
        lines.append(f"Python.h is missing (it is in python3-dev), {slow}.")
    return "\n  ".join(lines)


def list_stages(stages: list[Stage], seconds: list[float | None], preset: str) -> None:
    names = [f"seed{stage.seed}/{stage.run}" for stage in stages]
    for number, (stage, name, left) in enumerate(zip(stages, names, seconds, strict=True), 1):
        hours = "not timed" if left is None else f"{left / 3600:.2f} h"
        print(f"{number:3}  {name:{max(map(len, names))}}  {progress.state(stage, preset):23}  {hours:>9}")
    total = progress.duration(sum(filter(None, seconds)))
    print(f"Total: about {total} for {len(stages)} stages" + (", without those not timed" if None in seconds else ""))


def attempt(stage: Stage, args: argparse.Namespace) -> str | None:
    """Run a stage, and note in its folder how that ended. Returns why it failed, if it did."""
    kept, last = progress.kept_flags(stage), progress.note(stage)
    if kept and not stage.extra:
        print(f"It began with {shlex.join(kept)}")
    flags = [f"--preset={args.preset}", f"--device={args.device}", *stage.words(), *kept, *stage.extra]
    retry = stage.extra or "failed" in last or not progress.share_done(stage)
    progress.write_note(stage, {})
    outcome = processes.run(stage.script, flags, variables={runs.RETRY: "1" if retry else ""})
    if not outcome.code:
        progress.write_note(stage, {"inputs": progress.inputs(stage, args.preset), "extra": stage.extra})
        return None
    if outcome.code == MISTYPED_FLAG:
        progress.write_note(stage, last)
    elif outcome.code != -signal.SIGTERM:  # a time limit says nothing against its flags
        progress.write_note(stage, {"failed": outcome.reason})
    return outcome.reason


def run_stage(stage: Stage, args: argparse.Namespace, wait: bool = False) -> str | None:
    """`attempt`, once no other job is at this stage."""
    try:
        with files.lock(stage.folder / ".run_all", wait):
            return None if progress.settled(stage, args.preset) else attempt(stage, args)
    except files.Busy:
        print(f"{stage.folder}: another job is running it; waiting")
        return run_stage(stage, args, wait=True)
    except OSError as error:
        return str(error)


def run_stages(stages: list[Stage], seconds: list[float | None], args: argparse.Namespace) -> dict[Path, str]:
    """Returns why each stage that failed did so, and an empty reason for those that needed it."""
    failures: dict[Path, str] = {}
    began, reporting, ran = time.monotonic(), 0.0, 0
    for done, stage in enumerate(stages):
        if stage.needs and stage.home / stage.needs in failures:
            failures[stage.folder] = ""
            continue
        title = f"stage {done + 1} of {len(stages)}: seed{stage.seed}/{stage.run}"
        if progress.settled(stage, args.preset):
            changes = shlex.join(progress.note(stage)["extra"])
            print(f"{title}: finished already" + (f" with {changes}" if changes else "") + ", skipped")
            continue

        ahead = [i for i in range(done, len(stages)) if not progress.finished(stages[i])]
        if seconds:
            left = sum(seconds[i] or 0 for i in ahead)
        else:  # by the mean stage so far
            left = len(ahead) * (time.monotonic() - began) / ran if ran else 0
        print(f"\n== {title}" + (f"; about {progress.duration(left)} left in all" if left else ""))
        if reason := run_stage(stage, args):
            failures[stage.folder] = reason
        elif done in ahead:
            ran += 1
            if ahead[1:] and (args.preset != "demo" or reporting <= DEMO_REPORTS * (time.monotonic() - began)):
                start = time.monotonic()
                processes.run("report.py", ["--quiet", "--", str(args.out)])
                reporting += time.monotonic() - start
    return failures


def summary(stages: list[Stage], failures: dict[Path, str]) -> str:
    failed = [stage for stage in stages if failures.get(stage.folder)]
    lines = [f"{len(failed)} of {len(stages)} stages failed"]
    if len(failures) > len(failed):
        lines[0] += f", and {len(failures) - len(failed)} that need them did not run"
    lines += [f"  seed{stage.seed}/{stage.run}: {failures[stage.folder]}" for stage in failed]
    if unfinished := [stage.run for stage in failed if not progress.finished(stage)]:
        lines.append(f"The same command retries them. To give one a flag, add: --extra '{unfinished[0]} --flag value'")
    return "\n".join(lines)


@cli.command
def main(argv: cli.Argv = None) -> None:
    args = options.parse(argv)
    commands = [shlex.split(line) for line in os.environ["POINT_SSL_STAGES"].splitlines()]
    settle_defaults(args, list(dict.fromkeys(model for verb, model, *_ in commands if verb == "score")))

    # Whatever can be found wrong is found before any training.
    hardware = None if args.prepare else Hardware(args.device)  # a login node's card is not the one that trains
    places = plan.survey(args.data, args.preset, args.up_axis, args.columns)
    stages = plan.choose(plan.expand(commands, places), args)
    fetch_vits(stages, args.preset)
    print(describe_hardware(hardware, args.preset) if hardware else f"Preset {args.preset}", file=sys.stderr)
    describe_data(places)
    if hardware is None:
        print("Prepared. Without --prepare, the same command now needs no network.")
        return

    seconds: list[float | None] = []
    if args.dry_run or args.preset != "demo":  # timing the demo would take as long as running it
        seconds = progress.seconds_left(stages, args.preset, args.device, str(hardware.describe()), args.dry_run)
    if args.dry_run:
        list_stages(stages, seconds, args.preset)
        return

    failures = run_stages(stages, seconds, args)
    print()
    report = processes.run("report.py", ["--", str(args.out)]) if any(map(progress.finished, stages)) else None
    if failures:
        raise InputError(summary(stages, failures))
    if report and report.code:
        sys.exit(1)


if __name__ == "__main__":
    for number in processes.STOPS:
        signal.signal(number, processes.stop)
    main()
