"""What settings.json and result.json hold. `models.Checkpoint` does the same for checkpoint.pt."""

from __future__ import annotations

from typing import TypedDict, TypeVar, cast

from loaders.data import Description
from models import Fields

FORMAT = 1  # of result.json
Metrics = Fields  # a line of log.jsonl, or some of `Result`'s figures
Stored = TypeVar("Stored", bound="Settings")


class Settings(TypedDict, total=False):
    """Everything that a result depends on. A run has the fields that apply to its stage."""

    stage: str
    preset: str
    seed: int
    data: Description
    holdout: bool
    config: Fields  # the whole recipe
    changes: Fields  # the flags that departed from the preset
    encoder: str
    method: str | None  # the pretext task
    recipe: str  # whose way of fine-tuning: rae or dae
    checkpoint: Settings | None  # of the run that it started from
    tokenizer: Settings | None
    # Only within those two
    fingerprint: str  # of the weights
    finished: bool
    # fewshot.py
    folds: str  # official or seeded
    folds_fingerprint: str
    folds_left_out: int  # test clouds of the official folds that were trained on
    ways: list[int]
    shots: list[int]
    runs: int
    # robustness.py
    setting: str
    release: str  # of ModelNet40
    corruptions: str  # official or generated
    corruptions_fingerprint: str


class FewShot(TypedDict):
    """One setting, such as 5-way 10-shot, over its folds."""

    accuracy: float
    std: float
    runs: int
    best_epoch_accuracy: float


class Result(Settings, total=False):
    """The settings, where they ran, and the last line of the log. Scores are in percent."""

    format: int
    commit: str | None
    device: str
    precision: str
    torch: str
    seconds: float
    loss: float  # with its terms, each under its own name
    skipped_steps: int  # in the whole run
    loss_scale: float
    feature_spread: float
    probe_accuracy: float  # of a ridge classifier within the training split, during pre-training
    codes_used: float
    code_confidence: float
    accuracy: float
    best_epoch_accuracy: float | None  # picked on the test split, as are the other best_epoch figures
    mean_class_accuracy: float
    class_accuracy: dict[str, float]
    confusion: dict[str, dict[str, int]]  # true class -> predicted class -> clouds
    voting_accuracy: float
    validation_accuracy: float  # of the SVM, at its chosen C
    c: float
    few_shot: dict[str, FewShot]
    upright_accuracy: float
    level_accuracy: dict[str, list[float]]
    ce: dict[str, float]
    mce: float
    saliency_cd: float
    instance_miou: float
    best_epoch_instance_miou: float
    class_miou: float
    category_miou: dict[str, float]
    ap25: float
    best_epoch_ap25: float
    ap50: float
    class_ap25: dict[str, float]
    class_ap50: dict[str, float]


# Fields that a recipe has gained since format 1 was released, with the values that earlier runs had in effect.
ADDED: Fields = {"optimizer": "adamw", "layer_decay": 1.0, "min_steps": 0, "use_size": False}
ADDED |= {"muon_limit": 2048, "coarsest": 1, "decoder_points": 0, "seed_gain": 1.0}
REDEFINED = ("augment", "batch_size", "init", "min_steps", "pose")  # their defaults have changed for some runs


def upgraded(settings: Stored) -> Stored:
    """Settings or a result with those fields filled in, and likewise in the runs that it was built on."""
    filled: Fields = dict(settings)
    if "config" in settings:
        filled["config"] = {**ADDED, **settings["config"]}
    if settings.get("stage") == "pretrain":
        filled.setdefault("checkpoint", None)
    for name in "checkpoint", "tokenizer":
        if filled.get(name):
            filled[name] = upgraded(filled[name])
    return cast(Stored, filled)
