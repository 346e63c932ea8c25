"""One file to one cloud."""

from __future__ import annotations

from pathlib import Path

import numpy as np

SUFFIXES = (".npy", ".txt")
MOST_POINTS = 10_000


def read(path: Path, up_axis: str = "auto") -> np.ndarray:
    return np.load(path)[:, :3].astype(np.float64)


def prepare(cloud: np.ndarray, normalize: bool = True) -> np.ndarray:
    cloud = np.asarray(cloud, dtype=np.float64)[:, :3]
    if normalize:
        cloud = cloud - cloud.mean(0)
        cloud = cloud / np.sqrt(np.square(cloud).sum(1).max())
    return cloud.astype(np.float32)
