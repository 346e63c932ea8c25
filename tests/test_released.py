"""RUN folders written by a release must open in every later one. The files under released/ never change."""

import shutil

import numpy as np
import pytest
from support import ROOT

import predict
import report
import visualize

RELEASED = ROOT / "tests" / "released"


@pytest.mark.parametrize("run", sorted(RELEASED.glob("*/*/outputs.npz")), ids=lambda path: "/".join(path.parts[-3:-1]))
def test_a_released_checkpoint_predicts_as_it_did(tmp_path, run):
    flags = ["--category", "chair"] if run.parent.name == "segment" else []
    predict.main(["--checkpoint", run.parent, "--out", tmp_path / "now.npz", RELEASED / "cloud.npy", *flags])
    then, now = np.load(run), np.load(tmp_path / "now.npz")
    for name in {"features", "probabilities", "boxes"} & {*then}:
        np.testing.assert_allclose(now[name], then[name], atol=1e-3)


def test_released_results_are_reported_and_decoders_open(tmp_path):
    home = shutil.copytree(RELEASED / "format1", tmp_path / "runs")
    report.main([home])
    assert all(kind in (home / "report.md").read_text() for kind in ("classification", "segmentation", "detection"))
    visualize.main(["reconstruct", str(home / "rae"), str(home / "dae"), "--out", tmp_path / "a.png"])
    assert (tmp_path / "a.png").exists()
