import copy
import math

import pytest
import torch

import models
from harness import muon
from harness.hardware import Hardware
from harness.optimizer import Schedule, Stepper


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-3), (torch.float16, 0.02), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("shape", [(24, 24), (16, 80)])
@pytest.mark.parametrize("rank", [3, 16])
def test_the_iterations_apply_their_polynomial_to_the_singular_values(shape, rank, dtype, error):
    x = torch.randn(2, shape[0], rank) @ torch.randn(2, rank, shape[1]) + 0.2 * torch.randn(2, *shape) * (rank < 9)
    x += 0.2 * torch.randn(2, *shape) * (dtype != torch.float32)
    u, s, vh = torch.linalg.svd(x.double(), full_matrices=False)
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    expected = u @ s.diag_embed() @ vh
    assert (muon.orthogonalise(1e3 * x, dtype) - expected).norm() < error * expected.norm()


def test_it_equals_torchs_muon_on_matrices_and_adamw_on_the_rest():
    ours = models.mlp(3, 32, 32, 32, 96, 20)
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    stepper = Stepper(ours, Schedule(lr=0.01, weight_decay=0.5, optimizer="muon"), Hardware("cpu", "fp32"))
    first, *hidden = [p for p in theirs.parameters() if p.ndim == 2]
    biases = [p for p in theirs.parameters() if p.ndim == 1]
    references = [
        torch.optim.Muon(hidden, 0.01, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([{"params": [first]}, {"params": biases, "weight_decay": 0}], 0.01, weight_decay=0.5),
    ]
    for _ in range(4):
        gradients = [torch.randn_like(p) for p in ours.parameters()]
        stepper(lambda gs: {"loss": sum((p * g).sum() for p, g in zip(ours.parameters(), gs, strict=True))}, gradients)
        for parameter, gradient in zip(theirs.parameters(), gradients, strict=True):
            parameter.grad = gradient
        for reference in references:
            reference.step()
    for mine, reference, before in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        assert (mine - reference).norm() < 0.04 * (reference - before).norm()  # theirs iterates in bf16


@pytest.mark.parametrize("clip", [0, 100])
def test_the_loss_scale_and_a_bad_step_leave_no_trace(clip):
    plain = models.mlp(16, 16, 1)
    scaled, gradients = copy.deepcopy(plain), [1e-3 * torch.randn_like(p) for p in plain.parameters()]

    def losses(model, factor):
        return {"loss": factor * sum((p * p * g).sum() for p, g in zip(model.parameters(), gradients, strict=True))}

    for model, precision, factors in (plain, "fp32", [1, -3]), (scaled, "fp16", [1, math.inf, -3]):
        stepper = Stepper(model, Schedule(lr=0.01, clip=clip, optimizer="muon"), Hardware("cpu", precision))
        for factor in factors:
            stepper(losses, model, factor)
        assert stepper.applied() == 2
    torch.testing.assert_close(scaled.state_dict(), plain.state_dict(), atol=1e-6, rtol=0)


def test_matrices_past_the_limit_are_left_to_adamw():
    model = models.mlp(16, 64, 64, 32)
    stepper = Stepper(model, Schedule(optimizer="muon", muon_limit=32), Hardware("cpu", "fp32"))
    shapes = [p.shape for group in stepper.optimizer.param_groups if group["muon"] for p in group["params"]]
    assert shapes == [(64, 16), (32, 64)]
