"""--cuda-graphs and --compile without a GPU. A tape of operators stands in for the graph, and freezes what it would."""

from functools import partial

import pytest
import torch
from support import demo, same_weights
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import dvae
import fewshot
import finetune
import fps_knn
import models
import pretrain
from harness import graphs, optimizer, stage, stopwatch
from harness import trainer as training
from harness.hardware import Hardware
from harness.optimizer import Schedule
from harness.trainer import Trainer
from loaders import data


class Tape(TorchDispatchMode):
    """Replays the same operators with the same Python numbers on the same memory."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func is not torch.ops.aten._local_scalar_dense.default, "waits for the device"
        assert func is not torch.ops.aten.lift_fresh.default, "copies from the host"
        out = func(*args, **(kwargs or {}))
        aliases = func.is_view or torch.Tag.inplace_view in func.tags or func is torch.ops.aten._unsafe_view.default
        if func.namespace != "profiler" and not aliases:
            self.calls.append((func, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}, out))))
        return out

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, out in self.calls:
                for held, new in zip(tree_leaves(out), tree_leaves(func(*args, **kwargs)), strict=True):
                    if isinstance(held, torch.Tensor) and held is not new:
                        held.copy_(new)


@pytest.fixture
def tapes(monkeypatch):
    """All that get recorded."""
    made = []

    def record(work, *_):
        with Tape() as tape:
            work()
        made.append(tape)
        return tape.replay

    monkeypatch.setattr(graphs, "record", record)
    monkeypatch.setattr(graphs, "slower", lambda _: False)
    # As on a GPU: NumPy leaves no trace.
    monkeypatch.setattr(fps_knn, "argsort", partial(torch.argsort, dim=-1))
    monkeypatch.setattr(fps_knn, "arg_extreme", lambda x, largest: x.topk(1, largest=largest).indices)
    return made


@pytest.fixture
def short_ramp(monkeypatch):
    monkeypatch.setattr(training, "MOMENTUM", 0.7)  # reached at the third step


TINY = dict(epochs=3, batch_size=4)


def pretraining(method, **flags):
    teacher = dvae.untrained("demo").model if method == "rae" else None
    setup = pretrain.configure("demo", method, **TINY, **flags)
    if teacher:
        setup.update({"target_width": teacher.config.width})
    return partial(pretrain.train, setup, teacher=teacher)


def finetuning(recipe, encoder, **flags):
    start = stage.Start.of("demo", None, recipe, encoder)
    return partial(finetune.train, finetune.configure(start, "pb_t50_rs", **TINY, **flags))


def tokenizing(**flags):
    vit = {}, dict(vit_width=8, vit_depth=1, vit_heads=2)
    return partial(dvae.train, dvae.configure("demo", **TINY, **flags, vit="random"), image_model=vit)


STEPS = {
    "dvae": tokenizing,
    "rae": partial(pretraining, "rae"),
    "dae_transformer": partial(pretraining, "dae"),
    "dae_dgcnn": partial(pretraining, "dae", encoder="dgcnn"),
    "rae_finetune": partial(finetuning, "rae", "transformer"),
    "dae_finetune": partial(finetuning, "dae", "transformer"),
    "dgcnn_finetune": partial(finetuning, "dae", "dgcnn"),
}


def trained(name, hardware, **flags):
    """Twelve steps of the stage's own loop: its trainer, with the model and the log."""
    torch.manual_seed(0)
    trainer = Trainer(hardware)
    STEPS[name](**flags)(stopwatch.sample(data.load(None), 16), trainer)
    return trainer


def same(a, b):
    mine, theirs = a.model.state_dict(), b.model.state_dict()
    return a.log == b.log and all(torch.equal(mine[name], theirs[name]) for name in mine)


def both_ways(name, precision="fp32", **flags):
    return [trained(name, Hardware("cpu", precision, cuda_graphs=on), **flags) for on in (False, True)]


CASES = [(name, "fp32", "adamw") for name in STEPS] + [("dgcnn_finetune", "fp16", "muon")]
CASES += [pytest.param(name, "fp16", "muon", marks=pytest.mark.slow) for name in list(STEPS)[:-1]]


@pytest.mark.parametrize(("name", "precision", "method"), CASES)
def test_each_default_step_replays_bit_for_bit(name, precision, method, tapes, short_ramp, monkeypatch):
    monkeypatch.setattr(graphs.Recording.__init__, "__defaults__", (*graphs.Recording.__init__.__defaults__[:-1], 1))
    eager, replayed = both_ways(name, precision, optimizer=method)
    assert replayed.graphs.enabled and sum(tape.replays - 1 for tape in tapes) >= 4  # beyond the trials
    assert same(eager, replayed)


def test_the_toy_replays_while_nothing_is_frozen(tapes, short_ramp):
    assert same(toy(False), toy(True)) and [tape.replays for tape in tapes] == [8]


def freeze_rate(monkeypatch):
    def set_rate(stepper, progress):
        for group in stepper.optimizer.param_groups:
            group["lr"] = stepper.schedule.learning_rate(progress)

    monkeypatch.setattr(optimizer.Stepper, "set_rate", set_rate)


def freeze_momentum(monkeypatch):
    monkeypatch.setattr(Trainer, "steady", property(lambda _: True, lambda *_: None), raising=False)
    monkeypatch.setattr(training, "MOMENTUM", 0.1)


@pytest.mark.parametrize("freeze", [freeze_rate, freeze_momentum])
def test_the_tape_notices_a_frozen_number(freeze, tapes, short_ramp, monkeypatch):
    freeze(monkeypatch)
    monkeypatch.setattr(graphs, "close", lambda *_: True)
    assert not same(toy(False), toy(True))


def toy(cuda_graphs, fault=None):
    """A model with dropout, BatchNorm, clipping and a loss scale. `fault(step, output)` acts within each step."""
    torch.manual_seed(0)
    model = models.normed_mlp(3, 16, 16, dropout=0.3)
    trainer, x = Trainer(Hardware("cpu", "fp16", cuda_graphs=cuda_graphs)), torch.randn(40, 3)

    def losses(rows):
        output = model(rows).float()
        return {"loss": 0.01 * (fault(trainer.progress, output) if fault else output).square().mean()}

    trainer.begin(model, Schedule(2, 8, clip=1))
    for epoch in trainer.epochs(len(x)):
        for index in epoch:
            trainer.step(losses, x[index])
    return trainer


def assert_falls_back(reason, capsys, fault=None):
    eager, replayed = toy(False, fault), toy(True, fault)
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line and not replayed.graphs.enabled and same(eager, replayed)
    assert eager.stepper.scaler.state_dict() == replayed.stepper.scaler.state_dict()


@pytest.mark.parametrize(
    ("reason", "fault"), [("differs", lambda progress, x: x * progress), ("waits", lambda _, x: x / x.max().item())]
)
def test_a_step_that_cannot_be_replayed_loses_nothing(reason, fault, tapes, short_ramp, capsys):
    assert_falls_back(reason, capsys, fault)


def test_a_replay_that_skips_the_optimiser_loses_nothing(tapes, short_ramp, monkeypatch, capsys):
    def replay(tape, whole=Tape.replay):
        tape.calls = [call for call in tape.calls if "adam" not in str(call[0])]
        whole(tape)

    monkeypatch.setattr(Tape, "replay", replay)
    assert_falls_back("differs", capsys)


def test_a_capture_that_stops_within_the_optimiser_loses_nothing(short_ramp, monkeypatch, capsys):
    class Refuses(Tape):
        def __torch_dispatch__(self, func, *rest):
            if "adam" in str(func):
                raise RuntimeError("operation not permitted\nwhen stream is capturing")
            return super().__torch_dispatch__(func, *rest)

    def record(work, *_):
        with Refuses():
            work()

    monkeypatch.setattr(graphs, "record", record)
    assert_falls_back("not permitted", capsys)


def test_slower_replays_are_given_up(short_ramp, monkeypatch, capsys, request):
    slower, seconds = graphs.slower, iter([1.0, 1.2] * graphs.TRIALS)
    request.getfixturevalue("tapes")
    monkeypatch.setattr(graphs, "slower", slower)
    monkeypatch.setattr(graphs, "clock", lambda work, _: work() or next(seconds))
    assert_falls_back("slower", capsys)


def test_without_a_gpu_the_flag_says_so_and_changes_nothing(short_ramp, capsys):
    assert_falls_back("no GPU", capsys)


def test_a_fault_in_the_step_itself_is_still_raised(tapes, short_ramp):
    with pytest.raises(ZeroDivisionError):
        toy(True, lambda progress, x: x * (1 / (progress < 0.3)))


def test_a_replayed_evaluation_follows_the_weights(tapes):
    model, x = torch.nn.Linear(3, 2), torch.randn(20, 3)
    trainer = Trainer(Hardware("cpu", "bf16", cuda_graphs=True))
    trainer.begin(model, Schedule(1, 4))
    for _ in range(2):
        assert torch.equal(trainer.evaluate(model, (x,), False), trainer.hardware.infer(model, x, 4, False))
        torch.nn.init.normal_(model.weight)
    assert [tape.replays for tape in tapes] == [10]


def episodes(hardware, folds):
    setup = fewshot.configure(stage.Start.of("demo", encoder="pointnet"), epochs=4, batch_size=5)
    setup.update({"evaluate_every": 1})
    return fewshot.train(setup, data.load(None), Trainer(hardware), [fewshot.Fold(*fold) for fold in folds])


FOLDS = [(2, 5, 0), (2, 5, 1), (2, 10, 0), (3, 5, 0), (3, 5, 1)]


def test_few_shot_records_once_for_each_shape_and_no_episode_leaks_into_the_next(tapes, short_ramp, capsys):
    together = episodes(Hardware("cpu", "bf16", cuda_graphs=True), FOLDS)
    assert len(tapes) == 2 * 2 and not capsys.readouterr().err  # a step and an evaluation, for 2 and for 3 ways
    alone = episodes(Hardware("cpu", "bf16"), FOLDS[-1:])
    torch.testing.assert_close(together.model.state_dict(), alone.model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_the_flags_may_change_on_a_resume(tmp_path, tapes, short_ramp, monkeypatch):
    flags = "--encoder", "pointnet", "--epochs", 3, "--batch-size", 64, "--optimizer", "muon"
    demo(pretrain, tmp_path / "whole", *flags)
    save = training.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(training, "save", save_and_stop)
        for more in ["--cuda-graphs"], [], ["--cuda-graphs"]:
            with pytest.raises(SystemExit):
                demo(pretrain, tmp_path / "parts", *flags, *more)
    demo(pretrain, tmp_path / "parts", *flags)
    assert len(tapes) == 2 and same_weights(tmp_path / "whole", tmp_path / "parts")


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that --compile traces. Any break is an error, and nothing is built."""
    traced = []

    def backend(graph, _):
        traced.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    return traced


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_each_default_step_compiles_whole_and_once(name, compiled, short_ramp):
    eager, traced = (trained(name, Hardware("cpu", "fp32", compile=on)) for on in (False, True))
    assert len(compiled) == (2 if name == "dae_transformer" else 1)  # the second takes any number of masked patches
    assert [line["loss"] for line in traced.log] == pytest.approx([line["loss"] for line in eager.log], rel=1e-3)


@pytest.mark.slow
def test_few_shot_compiles_once_for_each_shape(compiled, short_ramp):
    episodes(Hardware("cpu", "fp32", compile=True), FOLDS)
    assert len(compiled) == 2


@pytest.mark.slow
def test_a_run_that_is_really_compiled_equals_an_eager_one(tmp_path, short_ramp, monkeypatch):
    torch.compiler.reset()
    options = {"fallback_random": True}  # so that both draw the same numbers
    monkeypatch.setattr(torch, "compile", partial(torch.compile, options=options))
    flags = "--encoder", "pointnet", "--epochs", 1, "--batch-size", 64, "--precision", "fp32"
    eager, fused = (demo(finetune, tmp_path / name, *flags, *more) for name, more in (("a", []), ("b", ["--compile"])))
    assert eager["config"] == fused["config"] and not same_weights(tmp_path / "a", tmp_path / "b")
    assert fused["loss"] == pytest.approx(eager["loss"], rel=1e-3)
