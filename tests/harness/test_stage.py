import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import support
import torch
from support import demo, refused, result, script

import detect
import dvae
import fewshot
import finetune
import models
import pretrain
import probe
import robustness
import saliency
import segment
from harness import launcher, runs, stage
from harness.trainer import Trainer
from loaders import data


@pytest.mark.parametrize("name", [name for name in models.ENCODERS if name != "detr"])
def test_every_encoder_learns_and_passes_through_every_stage(tmp_path, name):
    demo(pretrain, tmp_path / "pre", "--encoder", name, "--epochs", 3)
    log, start = runs.read_log(tmp_path / "pre"), ["--checkpoint", tmp_path / "pre"]
    assert log[-1]["loss"] < log[0]["loss"]
    assert demo(probe, tmp_path / "svm", *start)["accuracy"] > 30
    assert demo(finetune, tmp_path / "full", *start, "--epochs", 4, "--votes", 0)["accuracy"] > 20
    few = demo(fewshot, tmp_path / "few", *start, "--runs", 1, "--epochs", 1)
    assert few["encoder"] == name and len(few["few_shot"]) == 4


def test_downstream_refusals(tmp_path, trained):
    flags = ["--preset", "demo", "--out", tmp_path, "--checkpoint"]
    assert "has none" in refused(finetune, *flags, trained / "dae", "--readout", "b")
    assert "not of dgcnn" in refused(finetune, *flags, trained / "dgcnn", "--readout", "a")
    assert "is fixed" in refused(probe, *flags, trained / "dae", "--encoder", "dgcnn")
    assert "is a tokenizer" in refused(probe, *flags, trained / "dvae")
    assert "no such checkpoint" in refused(probe, *flags, tmp_path / "absent")
    assert "--data is missing" in refused(probe, "--out", tmp_path)


def shown(capsys, module, *flags):
    """Each recipe flag's value in --help."""
    module.main([*flags, "--help"])
    text = " ".join(capsys.readouterr().out.partition("recipe:")[2].split())
    return dict(re.findall(r"--([\w-]+)(?:(?! --[a-mo-z]).)*?\(default: ([^)]*)\)", text))


@pytest.mark.parametrize(
    ("module", "flags", "epochs", "batch_size", "lr"),
    [
        (dvae, "", 300, 64, 5e-4),
        (pretrain, "--method rae", 300, 128, 1e-3),
        (pretrain, "", 300, 128, 1e-3),
        (pretrain, "--encoder dgcnn", 1200, 128, 1e-3),
        (pretrain, "--encoder detr", 300, 16, 5e-4),
        (finetune, "--recipe rae", 300, 32, 5e-4),
        (finetune, "--recipe rae --protocol linear", 300, 32, 1e-3),
        (finetune, "", 300, 32, 5e-4),
        (finetune, "--encoder dgcnn", 200, 32, 5e-4),
        (fewshot, "", 150, 32, 5e-4),
        (robustness, "--encoder dgcnn", 200, 32, 5e-4),
        (saliency, "--encoder dgcnn", 300, 32, 5e-4),
        (segment, "", 300, 16, 2e-4),
        (detect, "", 1080, 8, 5e-4),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_the_papers_epochs_batch_and_rate(capsys, module, flags, epochs, batch_size, lr):
    values = shown(capsys, module, *flags.split())
    assert [values[name] for name in ("epochs", "batch-size", "lr")] == [str(epochs), str(batch_size), str(lr)]


def test_help_shows_what_the_command_as_typed_would_use(tmp_path, trained, capsys):
    assert shown(capsys, finetune)["readout"] == "class"
    flags = ["--preset", "demo", "--checkpoint", trained / "rae", "--epochs", 1, "--out", tmp_path / "run"]
    flags += ["--data", support.write_scanobjectnn(tmp_path / "scans")]
    values = shown(capsys, finetune, *flags)
    assert not (tmp_path / "run").exists() and len(values) > 15
    finetune.main(flags)
    used = result(tmp_path / "run")["config"]
    assert values == {name: str(used[name.replace("-", "_")]) for name in values}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in launcher.STAGES.split() if name != "run-all"])
def test_every_script_explains_itself(name):
    text = subprocess.run(script(name, "--help"), capture_output=True, text=True, check=True).stdout
    assert f"python {name}.py" in text and "(default: None)" not in text


def test_a_stage_is_callable_from_python_and_equals_its_command(tmp_path, trained):
    setup = finetune.configure(stage.Start.of("demo", trained / "dgcnn"), epochs=1)
    model, metrics = finetune.train(setup, data.load(None), Trainer(seed=3))
    made = demo(finetune, tmp_path, "--checkpoint", trained / "dgcnn", "--epochs", 1, "--seed", 3)
    saved = models.load_checkpoint(tmp_path)["weights"]
    assert metrics.items() <= made.items() and all(
        torch.equal(x.cpu(), saved[k]) for k, x in model.state_dict().items()
    )


def test_a_researchers_bug_keeps_its_traceback(tmp_path, monkeypatch):
    monkeypatch.setattr(models.PointNet, "forward", lambda *_: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        demo(pretrain, tmp_path, "--encoder", "pointnet")


@pytest.mark.parametrize("module", [dvae, pretrain, probe, finetune, fewshot, robustness, segment, detect])
def test_an_estimate_writes_nothing(tmp_path, capsys, module):
    flags = ["--method", "rae"] if module is pretrain else []
    module.main(["--preset", "demo", "--estimate", "--out", tmp_path / "run", *flags])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["seconds"] >= 0 and not any(tmp_path.iterdir())


@pytest.mark.parametrize("module", [probe, finetune, fewshot])
def test_small_doubles_the_patches_of_its_own_encoder_and_leaves_a_paper_size_one_alone(module):
    def patches(pretrained_as):
        start = stage.Start("small", stage.Start.of(pretrained_as, recipe="rae").sizes, "rae")
        return start.sizes.patches, module.configure(start).sizes.patches

    assert patches("small") == (32, 64) and patches("paper") == (64, 64)


@pytest.mark.slow
def test_each_paper_size_recipe_takes_real_steps(tmp_path):
    """With a real ViT-B from the hub, which is a 350 MB download."""
    shapenet = support.write_shapenet(tmp_path / "shapenet", classes=2, train=2, test=1, n=8192)
    scans = support.write_scanobjectnn(tmp_path / "scans", classes=2, train=2, test=1, n=2048)
    shapes = support.write_modelnet(tmp_path / "modelnet", "dat", classes=2, train=2, test=1, n=8192)

    def run(module, name, *flags):
        module.main(["--out", tmp_path / name, "--epochs", 1, "--batch-size", 2, *flags])
        assert result(tmp_path / name)["preset"] == "paper"
        assert module is probe or all(np.isfinite(line["loss"]) for line in runs.read_log(tmp_path / name))
        return result(tmp_path / name)["config"]

    classifiers = [name for name in models.ENCODERS if name != "detr" and not name.endswith("_seg")]  # those follow
    run(dvae, "dvae", "--data", shapenet, "--vit", "google/vit-base-patch16-224")
    methods = {"rae": ["--method", "rae", "--tokenizer", tmp_path / "dvae"], "mae": ["--method", "mae"]}
    for name, flags in (methods | {name: ["--encoder", name] for name in classifiers}).items():
        run(pretrain, name, "--data", shapenet, *flags)
        start, on_patches = ["--checkpoint", tmp_path / name], name in (*methods, "transformer", "hierarchical")
        assert run(finetune, f"{name}-scans", "--data", scans, *start)["points"] == (2048 if on_patches else 1024)
        if name in ("rae", "transformer", "dgcnn"):
            run(finetune, f"{name}-shapes", "--data", shapes, *start)
            run(fewshot, f"{name}-few", "--data", shapes, *start, "--ways", 2, "--shots", 2, "--runs", 1)
            assert run(probe, f"{name}-svm", "--data", scans, *start)["points"] == 2048
    parts, rooms = support.write_parts(tmp_path / "parts"), support.write_scannet(tmp_path / "rooms", 50_000)
    for name in "train", "val":
        (parts / "train_test_split" / f"shuffled_{name}_file_list.json").write_text(f'["shape_data/00/{name}0"]')
    for name in "rae", "transformer", "dgcnn_seg", "pointnet_seg":
        if name.endswith("_seg"):
            run(pretrain, name, "--data", shapenet, "--encoder", name)
        assert run(segment, f"{name}-parts", "--data", parts, "--checkpoint", tmp_path / name)["points"] == 2048
    rooms /= "scannet_train_detection_data"
    run(pretrain, "detr", "--data", rooms, "--encoder", "detr")
    sizes = run(detect, "boxes", "--data", rooms, "--checkpoint", tmp_path / "detr")
    assert (sizes["points"], sizes["points"] / sizes["stride"]) == (40_000, 2048)
    shutil.rmtree(tmp_path)  # gigabytes of checkpoints
