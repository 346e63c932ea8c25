"""What each loss sees, and what it may not see."""

from dataclasses import replace

import pytest
import torch
from support import backward_on_meta, in_one_graph, masked_points_are_unseen, sphere
from torch import nn

import corruptions
import fps_knn
import models
import point_dae
import pretrain
from fps_knn import InputError
from harness import presets

SPLIT = models.Split(torch.arange(4).expand(2, 4), torch.arange(4, 16).expand(2, 12))


def encoder(name):
    return models.build_encoder(presets.encoder("demo", name, "dae"))


def dae(name="transformer", **changes):
    return point_dae.build(
        encoder(name), replace(pretrain.default_config("dae", name), decoder_width=16, **changes)
    ).eval()


@pytest.fixture
def targets(monkeypatch):
    """The second argument of each Chamfer distance computed."""
    seen, chamfer = [], fps_knn.chamfer
    monkeypatch.setattr(fps_knn, "chamfer", lambda a, b: seen.append(b) or chamfer(a, b))
    return seen


@pytest.fixture
def doubling(monkeypatch):
    """Makes `affine` double every coordinate, so that a target's size tells where it came from."""
    twice = corruptions.CORRUPTIONS["affine"]._replace(function=lambda _: torch.tensor([2.0, 2, 2, 1]).diag()[None])
    monkeypatch.setitem(corruptions.CORRUPTIONS, "affine", twice)


@pytest.mark.parametrize(
    ("denoise", "radius", "masked"), [("both", 1, False), ("masking", 2, False), ("none", 2, True)]
)
def test_c1_to_c3_on_a_whole_cloud(doubling, targets, denoise, radius, masked):
    output = dae("dgcnn", corruption="affine+drop_local:0.5", denoise=denoise)(sphere(2, 64))
    assert torch.allclose(output.seen.norm(dim=-1), torch.tensor(2.0))
    assert torch.allclose(targets[0].norm(dim=-1), torch.tensor(float(radius)))
    assert len(targets[0][0].unique(dim=0)) == (32 if masked else 64)


@pytest.mark.parametrize(("denoise", "factor"), [("both", 1), ("masking", 2), ("none", 2)])
def test_c1_to_c3_on_patches(doubling, targets, denoise, factor):
    points = sphere(2, 128)
    dae(denoise=denoise)(points, SPLIT)
    centers, patches = fps_knn.group(points, 16, 16).cut(factor * points)
    assert torch.equal(targets[0], (patches[:, :4] if denoise == "none" else patches[:, 4:]).flatten(0, 1))
    assert torch.equal(targets[1], centers[:, :4] if denoise == "none" else centers)


@pytest.mark.parametrize("name", ["transformer", "hierarchical"])
def test_objectives(targets, name):
    points = sphere(2, 128)
    both = dae(name, global_weight=0.25)(points).losses
    assert both["loss"] == both["local"] + 0.25 * both["global"]
    assert dae(name, objective="local")(points).losses.keys() == {"local", "loss"}
    for objective, count in ("global", presets.encoder("demo", name, "dae").patches), ("whole", 128):
        losses = dae(name, objective=objective)(points).losses
        assert losses["loss"] == losses["global"] and "local" not in losses and targets[-1].shape == (2, count, 3)


def test_without_masking_every_patch_is_scored(targets):
    dae(corruption="affine")(sphere(2, 128))
    assert targets[0].shape == (2 * 16, 16, 3)


def test_predictions_cannot_see_masked_points():
    assert masked_points_are_unseen(dae(corruption="drop_patch"), SPLIT, "rebuilt")


def test_the_number_masked_can_be_drawn_outside(targets):
    model = dae()
    assert {model.draw_masked() for _ in range(200)} == {*range(8, 13)}  # 50% to 80% of 16
    model(sphere(2, 128), masked=3)
    assert targets[0].shape == (2 * 3, 16, 3)
    assert dae(corruption="affine").draw_masked() == 0


@pytest.mark.parametrize("name", models.ENCODERS)
def test_the_default_config_wraps_every_encoder(name):
    model = point_dae.build(encoder(name), point_dae.Config(decoder_width=16))
    model(sphere(2, model.encoder.config.points)).losses["loss"].backward()
    assert next(model.encoder.parameters()).grad.any()


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(3, 7, 1), nn.BatchNorm1d(7))

    def forward(self, points):
        return self.layers(points.mT).amax(-1)


def test_a_users_own_module_is_wrapped_as_it_is():
    own = Own().double()
    model = point_dae.build(own, point_dae.Config(decoder_width=16), points=96).double()
    assert own.training and own.layers[1].num_batches_tracked == 0
    output = model(sphere(2, 200).double())
    output.losses["loss"].backward()
    assert output.rebuilt.shape == (2, 96, 3) and own.layers[0].weight.grad.any()
    with pytest.raises(InputError, match=r"features \(b, c\)"):
        point_dae.build(nn.Linear(3, 7), point_dae.Config())
    with pytest.raises(InputError, match="no patches"):
        point_dae.build(own, point_dae.POINT_MAE)


@pytest.mark.parametrize("name", list(models.PAPER_ENCODERS))
def test_point_dae_never_waits_for_the_device(name):
    model = pretrain.build(pretrain.configure("demo", encoder=name))
    backward_on_meta(model, lambda m, x: pretrain.forward(m, x).losses["loss"])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "masked"), [("transformer", 9), ("dgcnn", None)])
def test_a_step_compiles_whole(name, masked):
    model = dae(name).train()
    in_one_graph(lambda x: pretrain.forward(model, x, masked=masked).losses["loss"], sphere(2, 256))


def test_a_denser_decoder_is_scored_on_as_many_points():
    points = sphere(2, 200)
    output = dae("pointnet", corruption="none", decoder_points=200)(points)
    distances = torch.cdist(output.rebuilt.double(), points.double()).square()
    assert output.seen.shape == (2, 64, 3) and output.rebuilt.shape == (2, 200, 3)
    assert output.losses["loss"].item() == pytest.approx((distances.amin(1) + distances.amin(2)).mean().item(), 1e-4)
