"""The demo's procedural data: ten classes of objects made of a few primitives, and rooms that hold them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

VERSION = 2  # raise it when the shapes change, since it stands in their fingerprint
SHAPE_SPLITS, ROOM_SPLITS = (100, 1200, 300), (256, 0, 48)  # how many are for training, unlabelled, and for the test
Vector = tuple[float, float, float]


class Piece(NamedTuple):
    part: int
    kind: str  # box, ball, tube or cone
    center: Vector
    half: Vector  # half its extent along each axis


def legs(part: int, x: float, z: float, top: float) -> list[Piece]:
    return [Piece(part, "tube", (i * x, top / 2, j * z), (0.04, top / 2, 0.04)) for i in (-1, 1) for j in (-1, 1)]


# Each takes three sizes near 1.
SHAPES: dict[str, Callable[[float, float, float], list[Piece]]] = {
    "airplane": lambda a, b, c: [
        Piece(0, "ball", (0, 0, 0), (a, 0.15, 0.15)),
        Piece(1, "box", (0.1, 0, 0), (0.18 * b, 0.02, c)),
        Piece(2, "box", (-0.85 * a, 0.2, 0), (0.1, 0.2 * b, 0.02)),
    ],
    "bench": lambda a, b, c: [
        Piece(0, "box", (0, 0.5 * b, 0), (0.7 * a, 0.04, 0.3 * c)),
        Piece(1, "box", (0, 0.5 * b + 0.25, -0.3 * c), (0.7 * a, 0.25, 0.03)),
        *legs(2, 0.65 * a, 0.25 * c, 0.5 * b),
    ],
    "bottle": lambda a, b, c: [
        Piece(0, "tube", (0, 0, 0), (0.3 * a, 0.5 * b, 0.3 * a)),
        Piece(1, "cone", (0, 0.5 * b + 0.3 * c, 0), (0.3 * a, 0.3 * c, 0.3 * a)),
    ],
    "chair": lambda a, b, c: [
        Piece(0, "box", (0, 0.5 * b, 0), (0.35 * a, 0.04, 0.35 * c)),
        Piece(1, "box", (0, 0.5 * b + 0.35, -0.35 * c), (0.35 * a, 0.35, 0.03)),
        *legs(2, 0.3 * a, 0.3 * c, 0.5 * b),
    ],
    "lamp": lambda a, b, c: [
        Piece(0, "ball", (0, 0, 0), (0.3 * c, 0.04, 0.3 * c)),
        Piece(1, "tube", (0, 0.5 * b, 0), (0.04, 0.5 * b, 0.04)),
        Piece(2, "cone", (0, b, 0), (0.4 * a, 0.25, 0.4 * a)),
    ],
    "mug": lambda a, b, c: [
        Piece(0, "tube", (0, 0, 0), (0.4 * a, 0.5 * b, 0.4 * a)),
        Piece(1, "ball", (0.4 * a + 0.15, 0, 0), (0.2, 0.3 * c, 0.04)),
    ],
    "rocket": lambda a, b, c: [
        Piece(0, "tube", (0, 0, 0), (0.2 * a, 0.6 * b, 0.2 * a)),
        Piece(1, "cone", (0, 0.6 * b + 0.25, 0), (0.2 * a, 0.25, 0.2 * a)),
        Piece(2, "box", (0, -0.5 * b, 0), (0.4 * c, 0.12, 0.01)),
    ],
    "sofa": lambda a, b, c: [
        Piece(0, "box", (0, 0.2 * b, 0), (0.8 * a, 0.2 * b, 0.35 * c)),
        Piece(1, "box", (0, 0.4 * b + 0.2, -0.3 * c), (0.8 * a, 0.2, 0.08)),
    ],
    "stool": lambda a, b, c: [
        Piece(0, "ball", (0, 0.7 * b, 0), (0.4 * a, 0.06, 0.4 * a)),
        *legs(1, 0.25 * c, 0.25 * c, 0.7 * b),
    ],
    "table": lambda a, b, c: [
        Piece(0, "box", (0, 0.7 * b, 0), (0.6 * a, 0.03, 0.45 * c)),
        *legs(1, 0.52 * a, 0.38 * c, 0.7 * b),
    ],
}


def surface(kind: str, n: int, half: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """n points on a primitive that fills the cube [-1, 1]³."""
    points = rng.uniform(-1, 1, (n, 3))
    if kind == "box":
        points[np.arange(n), rng.choice(3, n, p=1 / half / (1 / half).sum())] = rng.choice([-1, 1], n)
        return points
    if kind == "ball":
        points = rng.normal(size=(n, 3))
        return points / np.linalg.norm(points, axis=1, keepdims=True)
    angle, height = np.pi * points[:, 0], points[:, 1]
    radius = (1 - height) / 2 if kind == "cone" else 1
    return np.stack([radius * np.cos(angle), height, radius * np.sin(angle)], 1)


def shape(name: str, n: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """One object's points (n, 3) in random order, and the part (n,) that each lies on."""
    pieces = SHAPES[name](*rng.uniform(0.6, 1.4, 3))
    halves = np.array([piece.half for piece in pieces])
    areas = (halves * np.roll(halves, 1, axis=1)).sum(1)
    owner = rng.choice(len(pieces), n, p=areas / areas.sum())
    points = np.empty((n, 3))
    for i, piece in enumerate(pieces):
        points[owner == i] = piece.center + halves[i] * surface(piece.kind, int((owner == i).sum()), halves[i], rng)
    return points, np.array([piece.part for piece in pieces])[owner]


def turned(points: np.ndarray, angle: float) -> np.ndarray:
    return points @ [[np.cos(angle), 0, np.sin(angle)], [0, 1, 0], [-np.sin(angle), 0, np.cos(angle)]]


def shapes(count: int, n: int = 256) -> tuple[list[np.ndarray], list]:
    """Clouds (n, 4) with part labels and at any heading, and their classes, which take turns."""
    rng, names = np.random.default_rng(0), list(SHAPES)
    labels = [i % len(names) for i in range(count)]
    clouds = []
    for label in labels:
        points, parts = shape(names[label], n, rng)
        clouds.append(np.c_[turned(points, rng.uniform(0, 2 * np.pi)) + rng.normal(0, 0.01, (n, 3)), parts])
    return clouds, labels


FURNITURE = ("chair", "lamp", "sofa", "table")


def room(n: int, rng: np.random.Generator) -> tuple[np.ndarray, list[list[float]]]:
    """A floor with two to six pieces of furniture, in metres and z up, and their boxes (centre, size, class)."""
    count, pieces, boxes = rng.integers(2, 7), [], []
    for cell in rng.permutation(6)[:count]:  # of a 3 × 2 grid, so that no two overlap
        label = int(rng.integers(len(FURNITURE)))
        points = 0.8 * turned(shape(FURNITURE[label], n // 8, rng)[0], rng.integers(4) * np.pi / 2)[:, [2, 0, 1]]
        place = 2 * np.array(divmod(cell, 2)) + 1 + rng.uniform(-1, 1, 2) * (1 - np.abs(points[:, :2]).max(0))
        points += [*place, -points[:, 2].min()]
        pieces.append(points)
        boxes.append([*((points.min(0) + points.max(0)) / 2).tolist(), *np.ptp(points, axis=0).tolist(), label])
    floor = rng.uniform(0, [6, 4, 0], (n - count * (n // 8), 3))
    return rng.permutation(np.concatenate([*pieces, floor])) + rng.normal(0, 0.005, (n, 3)), boxes


def rooms(count: int, n: int = 1024) -> tuple[list[np.ndarray], list]:
    rng = np.random.default_rng(0)
    clouds, boxes = zip(*(room(n, rng) for _ in range(count)), strict=True)
    return list(clouds), list(boxes)
