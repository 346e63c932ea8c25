import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import support
import torch
from support import ROOT, demo, result

import fewshot
import finetune
import models
import predict
import probe
from harness import runs
from harness.stage import Start
from loaders import data


def test_a_result_says_how_it_was_made(trained):
    made, log = result(trained / "classifier"), runs.read_log(trained / "classifier")
    assert made["config"]["epochs"] == len(log) == 12 and made["seed"] == 0 and made["seconds"] > 0
    assert made["voting_accuracy"] > 50 and made["device"]
    if (ROOT / ".git").exists():
        head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True).stdout
        assert re.search(rf"(^|-g){head[:7]}", made["commit"])
    assert made["accuracy"] == log[-1]["accuracy"] > 60 and made["best_epoch_accuracy"] == max(
        x.get("accuracy", 0) for x in log
    )
    assert made["data"]["fingerprint"] and made["checkpoint"]["method"] == "dae" and made["changes"] == {"epochs": 12}


@pytest.mark.parametrize(("protocol", "readout"), [("linear", "c"), ("mlp3", "d")])
def test_frozen_protocols_change_only_the_head(tmp_path, trained, protocol, readout):
    made = demo(finetune, tmp_path, "--checkpoint", trained / "rae", "--protocol", protocol, "--epochs", 2)
    before, after = (models.load_checkpoint(run)["weights"] for run in (trained / "rae", tmp_path))
    backbone = [name for name in after if not name.startswith("head.")]
    assert any("regressor" in name for name in backbone) and all(torch.equal(before[n], after[n]) for n in backbone)
    assert made["changes"] == {"protocol": protocol, "epochs": 2}  # so that no report takes it for the default
    assert made["config"]["readout"] == readout and len(after) - len(backbone) == (2 if protocol == "linear" else 16)


def test_each_data_set_gets_its_augmentation(tmp_path, trained):
    scans, flags = support.write_scanobjectnn(tmp_path / "scans"), ["--epochs", 1, "--checkpoint"]
    config = demo(finetune, tmp_path / "a", "--data", scans, *flags, trained / "rae")["config"]
    assert [config[key] for key in ("augment", "rsmix", "smoothing", "votes")] == ["rotate_y", True, 0.2, 0]
    assert not models.load_checkpoint(tmp_path / "a")["normalized"]
    config = finetune.configure(Start.of("paper", trained / "rae"), "modelnet40").values
    assert [config[key] for key in ("augment", "rsmix", "smoothing")] == ["scale+translate", False, 0]
    config = demo(finetune, tmp_path / "c", "--data", scans, *flags, trained / "dgcnn")["config"]
    assert [config[key] for key in ("augment", "rsmix", "smoothing")] == ["scale+translate", False, 0.3]


def test_a_small_set_of_ones_own_gets_enough_steps_at_any_heading(tmp_path):
    few, start = data.load(support.write_folder(tmp_path)), Start.of("small", encoder="dgcnn")
    values = finetune.configure(start.on(few)).values
    assert values["min_steps"] >= 500 and "rotate_y" in values["augment"]
    assert finetune.configure(start.on(few), epochs=3).values["min_steps"] == 0
    typed = finetune.configure(start.on(few), epochs=values["epochs"])  # run_all.sh repeats a stage from its changes
    assert finetune.configure(start.on(few), **typed.changes).values == typed.values != values
    for other in replace(few, train_size=9843), replace(few, name="modelnet40"):
        assert finetune.configure(start.on(other)).values == finetune.configure(start).values != values


@pytest.mark.parametrize("module", [probe, finetune, fewshot])
def test_size_tells_apart_what_shape_cannot(tmp_path, module):
    rng = np.random.default_rng(0)
    for name, size in ("car", 4), ("house", 12):
        for split, count in ("train", 6), ("test", 15):
            (tmp_path / "set" / name / split).mkdir(parents=True)
            for i in range(count):
                cube = rng.random((64, 3)) * size * rng.uniform(0.9, 1.1)
                np.save(tmp_path / "set" / name / split / f"{i}.npy", cube)
    flags = ["--data", tmp_path / "set", "--encoder", "pointnet"]
    flags += ["--ways", 2, "--shots", 5, "--runs", 1, "--min-steps", 30] if module is fewshot else []
    assert demo(module, tmp_path / "blind", *flags)["accuracy"] < 80
    made = demo(module, tmp_path / "run", *flags, "--use-size")
    assert made["accuracy"] == made["mean_class_accuracy"] == 100
    if module is finetune:
        predict.main(["--checkpoint", tmp_path / "run", "--out", tmp_path / "out.npz", tmp_path / "set/house/test"])
        assert {*np.load(tmp_path / "out.npz")["labels"]} == {"house"}
