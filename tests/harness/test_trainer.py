"""The loop and the RUN folder: nothing is lost, and nothing stale is reused."""

import errno
import math
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from support import ROOT, demo, refused, result, same_weights, script, write_folder

import detect
import dvae
import fewshot
import finetune
import models
import pretrain
import probe
import segment
from fps_knn import InputError
from harness import runs
from harness.hardware import Hardware
from harness.optimizer import Schedule, Stepper
from harness.trainer import Trainer

CPU = Hardware("cpu", "fp32")


def train(model, losses, size, schedule, hardware, seed, run=None):
    trainer = Trainer(hardware, seed, run)
    trainer.begin(model, schedule)
    for epoch in trainer.epochs(size):
        for index in epoch:
            trainer.step(losses, index)
    return trainer.log


def test_one_bad_step_in_an_epoch_of_one_step_is_only_skipped():
    model, factors = torch.nn.Linear(1, 1), iter([1, math.nan, 1])
    log = train(model, lambda *_: {"loss": model(torch.ones(1)).sum() * next(factors)}, 2, Schedule(3), CPU, 0)
    assert log[2]["loss"] < log[0]["loss"]


def test_each_sample_is_seen_once_per_epoch_and_a_partial_batch_is_dropped():
    model, seen = torch.nn.Linear(1, 1), []

    def losses(index):
        seen.append(index)
        return {"loss": model(torch.ones(1)).sum()}

    train(model, losses, 11, Schedule(2, 5), CPU, 0)
    first, second = torch.cat(seen).view(2, 10)
    assert len(first.unique()) == len(second.unique()) == 10 and not torch.equal(first, second)


def test_decay_spares_vectors_and_tokens():
    model = torch.nn.Linear(2, 2)
    model.mask_token = models.token(1, 1, 2)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    train(model, lambda *_: {"loss": 0 * sum(p.sum() for p in model.parameters())}, 2, Schedule(1), CPU, 0)
    assert [name for name, value in model.state_dict().items() if not torch.equal(value, before[name])] == ["weight"]


@pytest.mark.parametrize("bad_steps", [{3}, range(30, 999)], ids=["once", "for good"])
def test_non_finite_losses(tmp_path, bad_steps):
    model, steps = models.mlp(2, 4, 1, norm=True), iter(range(999))

    def losses(*_):
        return {"loss": model(torch.randn(4, 2) * (math.nan if next(steps) in bad_steps else 1)).square().mean()}

    with runs.Run(tmp_path, {}) as run:
        if len(bad_steps) == 1:
            assert all(math.isfinite(line["loss"]) for line in train(model, losses, 50, Schedule(2, 2), CPU, 0, run))
        else:
            with pytest.raises(InputError, match="non-finite in epoch 2"):
                train(model, losses, 50, Schedule(4, 2), CPU, 0, run)
    assert all(weight.isfinite().all() for weight in models.load_checkpoint(tmp_path)["weights"].values())


def stop_at(monkeypatch, step, error=KeyboardInterrupt):
    count, call = iter(range(10**6)), Stepper.__call__

    def stopping(*arguments):
        if next(count) == step:
            raise error
        return call(*arguments)

    monkeypatch.setattr(Stepper, "__call__", stopping)


@pytest.mark.parametrize("name", ["dvae", "rae", "dgcnn in fp16", "muon", "finetune", "segment", "detect"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, trained, monkeypatch, capsys, name):
    stage, *flags = {
        "dvae": [dvae],
        "rae": [pretrain, "--method", "rae", "--tokenizer", trained / "dvae", "--pose", "random"],
        "dgcnn in fp16": [pretrain, "--encoder", "dgcnn", "--precision", "fp16"],
        "finetune": [finetune, "--checkpoint", trained / "rae", "--rsmix"],
        "muon": [finetune, "--optimizer", "muon", "--layer-decay", 0.8],
        "segment": [segment],
        "detect": [detect],
    }[name]
    flags += ["--epochs", 2, "--batch-size", 25, "--device", "cpu"]
    whole = demo(stage, tmp_path / "whole", *flags)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        stop_at(patch, 14)
        demo(stage, tmp_path / "broken", *flags)
    assert "has not finished" in refused(
        probe, "--preset", "demo", "--out", tmp_path / "x", "--checkpoint", tmp_path / "broken"
    )
    resumed = demo(stage, tmp_path / "broken", *flags)
    assert "resuming after epoch 1" in capsys.readouterr().out
    assert same_weights(tmp_path / "whole", tmp_path / "broken") and whole | {"seconds": 0} == resumed | {"seconds": 0}
    assert runs.read_log(tmp_path / "whole") == runs.read_log(tmp_path / "broken")
    (tmp_path / "broken" / "result.json").unlink()  # as if stopped after the last checkpoint
    assert demo(stage, tmp_path / "broken", *flags) | {"seconds": 0} == whole | {"seconds": 0}


# pretrain.py, but it says when it is halfway and waits there, alive, so that it cannot finish before the signal.
WAITS_HALFWAY = """
import signal, sys, time
import pretrain
from harness.trainer import Trainer
signal.signal(signal.SIGINT, signal.default_int_handler)
def step(trainer, *batch, step=Trainer.step):
    if trainer.progress > 0.5:
        print("halfway", flush=True)
        time.sleep(300)
    step(trainer, *batch)
Trainer.step = step
pretrain.main(sys.argv[1:])
"""


@pytest.mark.slow
@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda sign: sign.name)
def test_a_killed_process_resumes(tmp_path, demo_shapes, sign):
    flags = ["--encoder", "pointnet", "--epochs", 5, "--device", "cpu"]
    command = script("pretrain", "--preset", "demo", "--out", tmp_path / "broken", *flags)
    waiting = [sys.executable, "-c", WAITS_HALFWAY, *command[2:]]
    with subprocess.Popen(waiting, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "halfway\n" in process.stdout
            assert "another process" in refused(pretrain, *command[2:])
        finally:
            process.send_signal(sign)
        assert "Traceback" not in process.communicate()[1]
    assert len(runs.read_log(tmp_path / "broken")) == 2
    assert "training" in models.load_checkpoint(tmp_path / "broken")
    subprocess.run(command, check=True)
    demo(pretrain, tmp_path / "whole", *flags)
    assert same_weights(tmp_path / "whole", tmp_path / "broken")
    assert runs.read_log(tmp_path / "whole") == runs.read_log(tmp_path / "broken")


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    flags, fsync = ["--preset", "demo", "--encoder", "dgcnn", "--epochs", 2, "--out"], os.fsync

    def full(descriptor):
        if (tmp_path / "run" / "checkpoint.pt").exists() and os.fstat(descriptor).st_size > 10_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "checkpoint.pt: could not be written (No space" in refused(pretrain, *flags, tmp_path / "run")
    assert len(models.load_checkpoint(tmp_path / "run")["training"]["log"]) == 1
    assert not [*(tmp_path / "run").glob(".*.partial")]
    for folder in "run", "whole":
        pretrain.main([*flags, tmp_path / folder])
    assert same_weights(tmp_path / "run", tmp_path / "whole")


def test_few_shot_resumes_by_episode(tmp_path, monkeypatch):
    flags = ["--encoder", "pointnet", "--ways", 5, "--shots", 10, "--runs", 3, "--epochs", 4]
    whole = demo(fewshot, tmp_path / "whole", *flags)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        stop_at(patch, 20)  # an episode has eight steps
        demo(fewshot, tmp_path / "broken", *flags)
    assert len(runs.read_log(tmp_path / "broken")) == 2
    stop_at(monkeypatch, 8)
    assert demo(fewshot, tmp_path / "broken", *flags)["few_shot"] == whole["few_shot"]


def test_out_of_memory_names_the_flag_and_the_folder_can_be_reused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        stop_at(patch, 0, torch.OutOfMemoryError("CUDA out of memory"))
        assert "--batch-size" in refused(pretrain, "--preset", "demo", "--out", tmp_path)
    assert demo(pretrain, tmp_path, "--batch-size", 16, "--epochs", 1)["config"]["batch_size"] == 16


def test_finished_runs_are_skipped_and_other_settings_refused(tmp_path, monkeypatch):
    root = write_folder(tmp_path / "set")
    flags = ["--preset", "demo", "--data", root, "--out", tmp_path / "run", "--epochs", 1]
    pretrain.main(flags)
    first = result(tmp_path / "run")
    stop_at(monkeypatch, 0)
    pretrain.main([*flags, "--data", shutil.copytree(root, tmp_path / "renamed")])
    assert "epochs was 1, now 2" in refused(pretrain, *flags, "--epochs", 2)
    assert "seed was 0, now 1" in refused(pretrain, *flags, "--seed", 1)
    next(root.rglob("*.npy")).unlink()
    assert "data fingerprint" in refused(pretrain, *flags)
    assert result(tmp_path / "run") == first


def test_a_downstream_run_notices_a_changed_checkpoint(tmp_path, trained):
    source = shutil.copytree(trained / "dae", tmp_path / "source")
    flags = ["--preset", "demo", "--out", tmp_path / "run"]
    probe.main([*flags, "--checkpoint", source])
    probe.main([*flags, "--checkpoint", trained / "dae"])  # the same weights elsewhere are no change
    assert "checkpoint was" in refused(probe, *flags)
    checkpoint = models.load_checkpoint(source)
    checkpoint["weights"]["encoder.norm.bias"] += 1
    torch.save(checkpoint, source / "checkpoint.pt")
    assert "checkpoint fingerprint" in refused(probe, *flags, "--checkpoint", source)


def test_a_folder_has_one_owner_and_foreign_files_are_kept(tmp_path):
    with runs.Run(tmp_path / "held", {}):
        assert "another process" in refused(pretrain, "--preset", "demo", "--out", tmp_path / "held")
    (tmp_path / "checkpoint.pt").write_text("mine")
    assert "did not write" in refused(pretrain, "--preset", "demo", "--out", tmp_path)
    assert (tmp_path / "checkpoint.pt").read_text() == "mine"


def test_skipped_steps_are_logged_with_the_loss_scale():
    model, factors = torch.nn.Linear(1, 1), iter([1e-3, math.inf, math.inf, 1e-3, 1e-3, 1e-3])

    def losses(_):
        return {"loss": model(torch.ones(1)).float().sum() * next(factors)}

    log = train(model, losses, 6, Schedule(2, 2), Hardware("cpu", "fp16"), 0)
    assert [(line["skipped_steps"], line["loss_scale"]) for line in log] == [(2, 2**14), (0, 2**14)]


@pytest.mark.parametrize(("size", "epochs"), [(40, 5), (4, 2)])
def test_a_run_whose_steps_are_all_skipped_stops_although_its_loss_is_finite(size, epochs):
    model = torch.nn.Linear(1, 1)
    with pytest.raises(InputError, match="skipped"):  # the gradient of a root at 0 is infinite
        train(
            model,
            lambda _: {"loss": (0 * model.bias).sqrt().sum()},
            size,
            Schedule(epochs, 2),
            Hardware("cpu", "fp16"),
            0,
        )


def test_a_floor_of_steps_lengthens_the_epochs():
    model, seen = torch.nn.Linear(1, 1), []

    def losses(index):
        seen.append(index)
        return {"loss": model(torch.ones(1)).sum()}

    assert len(train(model, losses, 6, Schedule(4, 3, min_steps=20), CPU, 0)) == 4
    assert torch.cat(seen).bincount().tolist() == [12] * 6  # 24 steps, in whole passes


def test_without_a_loss_scale_one_skipped_epoch_stops_the_run():
    model, factors = torch.nn.Linear(1, 1), iter([1] * 3 + [math.nan] * 3)
    with pytest.raises(InputError, match=r"3 steps were skipped.* in epoch 2"):
        train(model, lambda _: {"loss": model(torch.ones(1)).sum() * next(factors)}, 6, Schedule(2, 2), CPU, 0)
