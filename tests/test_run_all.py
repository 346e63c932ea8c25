"""Whole commands, as a user types them."""

import itertools
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import support
import trimesh
from support import ROOT, result, run_all

import reproduce
from harness import plan
from reporting import tables


def finished(folder):
    return {str(path.parent.relative_to(folder)) for path in folder.rglob("result.json")}


def runnable(commands):
    return re.sub(r"python (\w+\.py)", rf"{sys.executable} {ROOT}/\1", commands)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--data", "absent"], ["--data", "."], ["--data", ""], ["--preset", "small"]])
def test_bad_data_is_an_error_and_never_the_demo(tmp_path, flags):
    done = run_all(*flags, cwd=tmp_path)
    assert done.returncode and done.stderr.startswith("error: ") and not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_data_in_the_default_folder_and_the_vit_are_checked_before_training(tmp_path):
    support.write_shapenet(tmp_path / "data" / "ShapeNet55")
    done = run_all("--vit", tmp_path, cwd=tmp_path)
    assert done.returncode and "model.safetensors" in done.stderr and not (tmp_path / "runs").exists()


def test_the_script_is_a_short_list():
    assert len((ROOT / "run_all.sh").read_text().splitlines()) <= 60
    assert not any(
        re.search(r"\beval\b", path.read_text()) for path in [ROOT / "run_all.sh", *ROOT.glob("harness/*.sh")]
    )


def test_the_readmes_five_lines(tmp_path, trained):
    for name in "models.py", "fps_knn.py":
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(trained / "dgcnn", tmp_path / "runs/demo/seed0/dae-dgcnn/pretrain")
    (code,) = blocks("README.md", "python")
    subprocess.run([sys.executable, "-E", "-c", code + "assert features.shape == (8, 256)"], cwd=tmp_path, check=True)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The folder in which the bare command was run, and what it printed."""
    home = tmp_path_factory.mktemp("demo")
    done = run_all(cwd=home)
    assert done.returncode == 0, done.stderr
    return home, done.stdout


@pytest.mark.slow
def test_the_demo_finishes_prints_its_table_and_is_skipped_the_second_time(demo):
    home, text = demo
    assert "this is the demo" in text and "stage 29 of 29" in text and "Not comparable" in text
    made = {run: result(home / "runs/demo" / run) for run in finished(home / "runs/demo")}
    assert len(made) == 29 and all(run["accuracy"] > 35 for run in made.values() if "accuracy" in run)
    assert sum("instance_miou" in run for run in made.values()) == 4
    assert sum("ap25" in run for run in made.values()) == 2
    (pictures,) = [block for block in blocks("docs/tables.md", "bash") if "visualize.py" in block]
    subprocess.run(["bash", "-ec", runnable(pictures)], cwd=home, check=True)
    assert len([*home.glob("*.png")]) == 4
    again = run_all(cwd=home).stdout
    assert again.count("finished already") == 29 and "== " not in again


@pytest.mark.slow
@pytest.mark.parametrize("model", ["dae-transformer", "rae-transformer", "dae-dgcnn"])
def test_the_demo_shows_what_pre_training_buys(demo, model):
    home = demo[0] / "runs/demo/seed0"
    svm, few_shot, fine_tuned = (
        result(home / model / f"{stage}-demo")["accuracy"] - result(home / f"{model}-scratch/{stage}-demo")["accuracy"]
        for stage in ("probe", "fewshot", "finetune")
    )
    assert svm > 0 and few_shot > 0 and svm + few_shot + fine_tuned > 15


@pytest.mark.slow
def test_reproduce_shares_every_run_of_the_demo(demo, demo_shapes, capsys):
    out = demo[0] / "runs/demo"
    args = reproduce.parser().parse_args(["all", "--preset", "demo", "--out", str(out)])
    runner, before = reproduce.Runner(args, plan.survey(None, "demo"), 0), finished(out)
    stages = {"--encoder dgcnn": ["probe", "fewshot", "finetune"], "--encoder detr": ["detect"]}
    stages |= dict.fromkeys(["--method dae", "--method rae"], ["probe", "fewshot", "finetune", "segment"])
    for flags, scratch in itertools.product(stages, (False, True)):
        for stage in stages[flags]:
            runner.cell(tables.Cell(pre=flags, stage=stage, scratch=scratch))
    assert capsys.readouterr().out.count("finished already") == 29 and finished(out) == before


@pytest.mark.slow
def test_real_stages_on_official_data_sets(tmp_path):
    root = tmp_path / "my data's $HOME"
    support.write_shapenet(root / "ShapeNet55-34")
    support.write_modelnet(root / "ModelNet" / "modelnet40_normal_resampled", "text")
    support.write_folds(root / "ModelNetFewshot")
    support.write_scanobjectnn(root / "ScanObjectNN")
    support.write_scannet(root / "ScanNet")
    flags = ["--models", "rae,detr", "--extra", "*/fewshot-* --runs 1", "--extra", "* --epochs 2"]
    for pattern in "rae-transformer/probe-pb*", "rae-transformer/fewshot-*", "dae-detr/*":
        flags += ["--only", pattern]
    done = run_all("--data", root, "--preset", "demo", "--out", "out", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "segmentation: not run, for lack of data" in done.stderr and "absent: shapenetpart (" in done.stderr
    home = tmp_path / "out/seed0/rae-transformer"
    assert finished(home) == {"pretrain", "probe-pb_t50_rs", "fewshot-modelnet40"}
    assert result(home / "pretrain")["tokenizer"]["data"]["name"] == "shapenet55"
    assert result(home / "probe-pb_t50_rs")["data"]["name"] == "pb_t50_rs"
    assert result(home / "fewshot-modelnet40")["folds"] == "official"
    boxes = result(home.parent / "dae-detr" / "detect-scannet")
    assert boxes["checkpoint"]["data"]["name"] == "scannet_frames" and boxes["config"]["epochs"] == 2


@pytest.mark.slow
def test_the_advice_after_a_failure_works_and_changes_are_not_hidden(tmp_path):
    root = support.write_folder(tmp_path / "clouds")
    flags = ["--data", root, "--preset", "demo", "--models", "dgcnn", "--only", "dae-dgcnn/probe-own"]
    home = tmp_path / "runs/demo/seed0/dae-dgcnn"

    # Pre-training runs out of memory after it has written its checkpoint.
    broken = "import numpy\ndef savez(*_, **__): raise MemoryError\nnumpy.savez = savez\n"
    (tmp_path / "sitecustomize.py").write_text(broken)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path))
        done = run_all(*flags, cwd=tmp_path)
    assert done.returncode == 1 and "seed0/dae-dgcnn/pretrain: out of memory" in done.stderr
    advice = re.search("--extra '(.*) --flag value'", done.stderr)[1]
    done = run_all(*flags, "--extra", f"{advice} --batch-size 4", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert result(home / "pretrain")["changes"] == {"batch_size": 4} and [
        *home.glob("pretrain/set-aside-*/checkpoint.pt")
    ]
    assert run_all(*flags, cwd=tmp_path).stdout.count("finished already") == 2

    shutil.rmtree(home / "pretrain")
    done = run_all(*flags, cwd=tmp_path)
    assert done.returncode == 1 and re.search("probe-own: .*checkpoint fingerprint", done.stderr)


@pytest.mark.slow
def test_a_run_of_an_older_demo_is_left_whole_and_a_dry_run_times_real_steps(tmp_path):
    released, run = ROOT / "tests/released/format1/dvae", tmp_path / "runs/demo/seed0/dvae"
    shutil.copytree(released, run)
    done = run_all("--only", "dvae", cwd=tmp_path)
    assert done.returncode and "move it away" in done.stderr
    assert result(run) == result(released) and support.same_weights(run, released)
    run.rename(tmp_path / "old")
    assert run_all("--only", "dvae", "--extra", "dvae --epochs 1", cwd=tmp_path).returncode == 0
    done = run_all("--dry-run", "--only", "rae-transformer/fewshot-*", cwd=tmp_path)
    assert re.search(r"dvae +finished +0.00 h\n.*to do .* h\n.*to do .* h\nTotal: about [1-9]", done.stdout), (
        done.stdout
    )


@pytest.mark.slow
def test_the_walk_through_from_meshes_to_predictions(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"bolt": lambda s: trimesh.creation.cylinder(s, 9), "bracket": lambda s: trimesh.creation.box((s, 3, 4))}
    (tmp_path / "new").mkdir()
    for name, make in shapes.items():
        (tmp_path / "parts" / name).mkdir(parents=True)
        for i in range(10):
            make(rng.uniform(0.5, 1.5)).export(tmp_path / "parts" / name / f"{i}.{['stl', 'obj', 'ply'][i % 3]}")
        make(1).apply_scale(25.4).export(tmp_path / "new" / f"{name}.STL", "stl")
    commands = blocks("docs/own-data.md", "bash")[0].replace("small", "small --min-steps 30")
    subprocess.run(["bash", "-ec", runnable(commands)], cwd=tmp_path, check=True)
    assert np.load(tmp_path / "predictions.npz")["labels"].tolist() == ["bolt", "bracket"]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_installed_command_ignores_the_users_own_modules(tmp_path, way):
    source, pip = tmp_path / "source", [sys.executable, "-m", "pip", "--quiet"]
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "data", "build", "*.egg-info"))
    if way == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, source], check=True)
    else:
        commit = "git init -q && git add -A && git -c user.name=test -c user.email=test@example.org commit -qm test"
        subprocess.run(["bash", "-c", commit], cwd=source, check=True)
    package = next(tmp_path.glob("*.whl")) if way == "wheel" else f"git+file://{source}"
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", package], check=True)
    assert {path.name.split("-")[0] for path in (tmp_path / "site").iterdir()} == {"bin", "point_ssl"}

    support.write_folder(tmp_path / "project" / "clouds")
    for name in "models.py", "data.py":
        (tmp_path / "project" / name).write_text("raise SystemExit('the user\\'s file was imported')")
    command = [tmp_path / "site/bin/point-ssl", "run-all", "--data", "clouds", "--preset", "demo", "--models", "dgcnn"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)  # the user's repository is not ours
    subprocess.run([*command, "--only", "*-scratch/probe-*"], cwd=tmp_path / "project", env=environment, check=True)
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=source, capture_output=True, text=True).stdout.strip()
    recorded = result(tmp_path / "project/runs/demo/seed0/dae-dgcnn-scratch/probe-own")["commit"]
    assert recorded == (head if way == "git" else None) and (tmp_path / "project/runs/demo/report.md").exists()
