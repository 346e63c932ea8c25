"""What each loss sees, and what it may not see."""

import copy
import math

import pytest
import torch
from support import backward_on_meta, in_one_graph, masked_points_are_unseen, sphere

import classifier
import corruptions
import models
import point_rae
import pretrain
import tokenizer
from harness import presets

SPLIT = models.Split(torch.arange(4).expand(2, 4), torch.arange(4, 16).expand(2, 12))


def rae(**changes):
    return point_rae.PointRAE(
        models.build_encoder(presets.encoder("demo", "transformer", "rae")),
        point_rae.Config(**{"target": "points"} | changes),
    ).eval()


def test_predictions_cannot_see_masked_points():
    assert masked_points_are_unseen(rae(), SPLIT, "predicted")


def test_the_number_masked_can_be_drawn_outside():
    model = rae()
    assert model.draw_masked() == 12 and model(sphere(2, 128), masked=5).regressed.shape[1] == 5


def test_the_moving_average_follows_and_gets_no_gradient():
    model = rae(momentum=0.75).train()
    model.encoder.norm.bias.data.fill_(4)
    model(sphere(2, 128)).losses["loss"].backward()
    assert (model.ema.norm.bias == 1).all() and all(p.grad is None for p in model.ema.parameters())
    model.eval()(sphere(2, 128))
    assert (model.ema.norm.bias == 1).all()


@pytest.mark.parametrize(("calls", "new_step"), [(1, True), (1, False), (3, False)])
def test_the_moving_average_advances_once_per_optimiser_step(calls, new_step):
    model = rae(momentum=0.75).train()
    optimizer, expected = torch.optim.SGD(model.parameters(), 0.1), copy.deepcopy(model.ema)
    for _ in range(3):
        for average, weight in zip(expected.parameters(), model.encoder.parameters(), strict=True):
            average.copy_(0.75 * average + 0.25 * weight.detach())
        for _ in range(calls):
            model(sphere(2, 128), new_step=new_step).losses["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(list(model.ema.parameters()), list(expected.parameters()))


@pytest.mark.parametrize(("regressor", "decoder"), [(0, 0), (0, 1), (1, 0), (2, 2)])
def test_every_parameter_of_each_ablation_is_trained(regressor, decoder):
    model = rae(regressor_depth=regressor, decoder_depth=decoder).train()
    losses = model(sphere(2, 128)).losses
    losses["loss"].backward()
    unused = {name for name, p in model.named_parameters() if p.requires_grad and p.grad is None}
    assert ("alignment" in losses) == bool(regressor)
    assert all(name.startswith("regressor.position") and not regressor + decoder for name in unused)


def test_alignment_losses_by_hand():
    a, b = torch.tensor([[[2.0, 0], [0, 1]]]), torch.tensor([[[1.0, 0], [-1, 0]]])
    assert point_rae.alignment_loss(a, b, "cosine") == 0.5
    assert point_rae.alignment_loss(a, b, "mse") == 0.75

    def picks_first(*cosines):
        return -math.log(math.exp(cosines[0]) / sum(map(math.exp, cosines)))

    info = (picks_first(1, -1) + picks_first(0, 0)) / 2
    xent = (2 * picks_first(1, -1, 0) + picks_first(0, 0, 0) + picks_first(0, -1, -1)) / 4
    assert point_rae.alignment_loss(a, b, "info_nce", 1) == pytest.approx(info)
    assert point_rae.alignment_loss(a, b, "nt_xent", 1) == pytest.approx(xent)


def test_the_read_outs_agree_with_each_other():
    model, points = rae(), sphere(2, 128)
    a, b, c, d, both = (point_rae.read_out(model.encoder, model.regressor, points, how) for how in [*"abcd", "sum"])
    assert torch.equal(a, model.encoder(points)) and not torch.allclose(a, b)
    assert torch.equal(d, torch.cat([a, b], 1)) and torch.equal(both, a + b)
    torch.testing.assert_close(c, torch.cat([(a + b)[:, :48] / 2, a.maximum(b)[:, 48:]], 1))


@pytest.mark.parametrize("alignment", ["cosine", "nt_xent"])
def test_point_rae_never_waits_for_the_device(alignment):
    sizes = presets.encoder("demo", "transformer", "rae")
    teacher = tokenizer.Tokenizer(tokenizer.Config(256, 16, 8, hidden=4, vit_width=8, vit_depth=1, vit_heads=2))
    backward_on_meta(teacher, lambda m, x: m(x, x.new_ones(()))["loss"])
    model = point_rae.PointRAE(models.build_encoder(sizes), point_rae.Config(target_width=16, alignment=alignment))
    backward_on_meta(model, lambda m, x: pretrain.forward(m, x, teacher).losses["loss"])
    model = classifier.Classifier(models.build_encoder(sizes), classifier.Config(3, "d"))
    backward_on_meta(model, lambda m, x: m(corruptions.augment(corruptions.rsmix(x)[0], "rotate_y+scale")).sum())


@pytest.mark.slow
def test_a_step_compiles_whole():
    teacher = tokenizer.Tokenizer(tokenizer.Config(128, 16, 8, 16, 8, hidden=4, vit_width=8, vit_depth=1, vit_heads=2))
    model = rae(target="tokens", target_width=16, momentum=1).train()
    in_one_graph(lambda x: pretrain.forward(model, x, teacher.eval(), 12).losses["loss"], sphere(2, 256))


@pytest.mark.slow
def test_fine_tuning_compiles_whole():
    model = classifier.Classifier(rae().encoder, classifier.Config(3, "b", regressor_depth=1)).train()
    in_one_graph(lambda x: model(corruptions.augment(corruptions.rsmix(x)[0], "rotate_y")).sum(), sphere(4, 128))


def test_a_picture_does_not_depend_on_the_length_that_the_cosine_loss_leaves_free():
    model, points, pictures = rae(target="tokens", target_width=16), sphere(2, 128), []
    teacher = tokenizer.Tokenizer(tokenizer.Config(128, 16, 8, 16, 8, hidden=4, vit_depth=0)).eval()
    for _ in range(2):
        torch.manual_seed(0)
        pictures.append(pretrain.reconstruct(model, points, teacher)["reconstructed"])
        for weight in model.head.parameters():
            weight.data *= 100
    torch.testing.assert_close(*pictures)
