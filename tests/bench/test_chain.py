import pytest

from bench import chain, traffic
from bench.stages import Job


def test_hours_are_the_recipes_steps_and_tests_at_their_counted_cost(monkeypatch):
    def count(forward, parameters=(), schedule=None):
        output = forward()
        assert output.is_meta and output.shape == (() if schedule else (128, 2))
        return traffic.Traffic(launches=1000, kernel_seconds=0.02) if schedule else traffic.Traffic(kernel_seconds=1)

    monkeypatch.setattr(traffic, "count", count)
    job = Job("finetune", "modelnet40", {"encoder": "pointnet", "epochs": 10, "batch_size": 32}, "demo")
    hours = chain.hours(job, [chain.Runs(2, 100, 64), chain.Runs(1, 32, 128)])
    steps, tests = 10 * (2 * 3 + 1), 5 * 2  # at a batch of 32; and of 128, every other epoch
    assert hours == pytest.approx(
        {"eager": (steps * 0.033 + tests) / 3600, "cuda_graphs": (steps * 0.02 + tests) / 3600}
    )


@pytest.mark.slow
def test_every_stage_of_the_chain_can_be_counted():
    rows = chain.estimate("fast")
    assert len(rows) == 4 + 9 + 1 and all(0 < row["cuda_graphs"] <= row["eager"] for row in rows.values())
