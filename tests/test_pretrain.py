import numpy as np
import pytest
import support
import torch
from support import demo, refused, result, same_weights, write_folder

import dvae
import models
import pretrain
from harness import cli, runs


@pytest.mark.parametrize("module", [dvae, pretrain], ids=["dvae", "pretrain"])
def test_pre_training_never_reads_the_test_split(tmp_path, module):
    for name in "ab":
        root = write_folder(tmp_path / f"set-{name}")
        for file in root.glob("*/test/*.npy"):
            np.save(file, np.random.default_rng(ord(name)).normal(size=(160, 3)))
        demo(module, tmp_path / name, "--data", root, "--epochs", 2, "--device", "cpu")
    assert same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--method rae", "needs --tokenizer"),
        ("--method rae --target points --encoder dgcnn", "cannot use dgcnn"),
        ("--method rae --target points --corruption affine+drop_patch", "only masks"),
        ("--method rae --target points --tokenizer x", "--tokenizer has no meaning"),
        ("--method rae --target points --regressor-depth 0 --alignment mse", "nothing to align"),
        ("--method rae --target points --objective local", "--objective has no meaning"),
        ("--method mae --encoder dgcnn", "Point-MAE masks"),
        ("--method mae --corruption affine", "only masks"),
        ("--method supervised --corruption affine", "--corruption has no meaning"),
        ("--alignment mse", "--alignment has no meaning"),
        ("--corruption drop_local", "adds or removes points"),
        ("--corruption affine --mask-ratio 0.5", "--mask-ratio has no meaning"),
        ("--mask-ratio 1", "mask ratio"),
        ("--encoder dgcnn --objective local", "no patches"),
        ("--encoder dgcnn --local-decoder fc", "without a local loss"),
        ("--encoder dgcnn --depth 3", "--depth has no meaning"),
        ("--objective local --global-weight 1", "without a global loss"),
        ("--tnets", "pointnet"),
        ("--width 0", "at least 1"),
        ("--augment spin", "unknown augmentation"),
        ("--epochs 0", "at least 1 epoch"),
        ("--device cuda:99", "not available"),
    ],
)
def test_senseless_combinations_are_refused_before_the_data_is_read(tmp_path, flags, reason):
    assert reason in refused(pretrain, "--data", tmp_path / "absent", "--out", tmp_path / "run", *flags.split())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"epochs": 300, "batch_size": 128, "lr": 1e-3, "augment": "none", "mask_ratio": (0.5, 0.8)}),
        ("--encoder dgcnn", {"epochs": 1200, "corruption": "affine+drop_local"}),
        ("--corruption drop_patch", {"augment": "none", "global_weight": 0.005}),
        ("--encoder detr", {"points": 20_000, "batch_size": 16, "lr": 5e-4, "mask_ratio": (0.75,)}),
        ("--encoder dgcnn --corruption scale", {"augment": "translate"}),
        ("--encoder pointnet2 --corruption none", {"augment": "scale+translate"}),
        ("--method mae", {"mask_ratio": (0.6,), "augment": "scale+translate", "local_decoder": "fc"}),
        ("--method rae --tokenizer x", {"mask_ratio": (0.8,), "alignment": "cosine", "augment": "scale+translate"}),
    ],
)
def test_paper_recipes(flags, expected):
    args = pretrain.parser().parse_args(flags.split())
    assert expected.items() <= pretrain.configure("paper", args.method or "dae", **cli.given(args)).values.items()


def test_going_on_from_a_checkpoint(tmp_path, trained):
    flags = ["--checkpoint", trained / "dgcnn", "--epochs", 1]
    made = demo(pretrain, tmp_path / "still", *flags, "--lr", 0, "--weight-decay", 0)
    before, after = (models.load_checkpoint(run)["weights"] for run in (trained / "dgcnn", tmp_path / "still"))
    assert all(torch.equal(before[name], after[name]) for name in before if name.endswith(("weight", "bias")))
    assert made["encoder"] == "dgcnn" and made["checkpoint"]["config"]["epochs"] == 3
    assert made["loss"] < runs.read_log(trained / "dgcnn")[0]["loss"]
    assert "checkpoint was" in refused(
        pretrain, "--preset", "demo", "--encoder", "dgcnn", "--epochs", 3, "--out", trained / "dgcnn", *flags[:2]
    )


def test_another_method_on_other_data_takes_the_encoder_alone(tmp_path, trained):
    flags = ["--method", "rae", "--target", "points", "--data", write_folder(tmp_path / "set"), "--epochs", 1]
    demo(pretrain, tmp_path / "run", "--checkpoint", trained / "dae", *flags, "--lr", 0, "--weight-decay", 0)
    before, after = (models.load_checkpoint(run)["weights"] for run in (trained / "dae", tmp_path / "run"))
    assert torch.equal(before["encoder.norm.weight"], after["ema.norm.weight"])
    assert not torch.equal(before["norm.weight"], after["norm.weight"])


def test_the_probe_is_logged_where_there_are_labels(tmp_path, trained):
    assert ["probe_accuracy" in line for line in runs.read_log(trained / "dgcnn")] == [False, True, True]
    assert result(trained / "dgcnn")["probe_accuracy"] > 30
    for i, cloud in enumerate(support.clouds(range(6))):
        np.save(tmp_path / f"{i}.npy", cloud)
    assert "probe_accuracy" not in demo(pretrain, tmp_path / ".run", "--data", tmp_path, "--epochs", 1)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("flags", [["--encoder", "dgcnn"], [], ["--method", "rae", "--target", "points"]], ids=str)
def test_half_precision_trains(tmp_path, precision, flags):
    demo(pretrain, tmp_path, "--precision", precision, "--epochs", 3, *flags)
    first, _, last = (line["loss"] for line in runs.read_log(tmp_path))
    assert last < first


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [
        ("--corruption scale", "", {"corruption": "scale", "augment": "translate"}),
        ("--method rae --target points", "--method dae", {"corruption": "affine+drop_patch", "decay": "matrices"}),
    ],
)
def test_going_on_keeps_the_task_unless_the_method_changes(tmp_path, first, then, expected):
    flags = ["--data", write_folder(tmp_path / "set"), "--epochs", 1]
    demo(pretrain, tmp_path / "first", *flags, *first.split())
    made = demo(pretrain, tmp_path / "then", *flags, "--checkpoint", tmp_path / "first", *then.split())
    assert expected.items() <= made["config"].items()
