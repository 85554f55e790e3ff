"""Augmentation, recipes, the loop and checkpoints. Imports neither Prefect, Spark nor DVC."""

from vendimia.models import BACKBONE_CODE

# What a trained model depends on. A change to any of it makes the training stages stale.
TRAINING_CODE = (
    *BACKBONE_CODE, "training", "data/shards.py", "evaluation/calibration.py", "evaluation/metrics.py",
    "models/bundle.py", "models/centres.py", "models/head.py", "models/spec.py",
)  # fmt: skip
