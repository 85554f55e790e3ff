"""Augmentation, recipes, the loop and checkpoints. Imports neither Prefect, Spark nor DVC."""

# What a trained model depends on. A change to any of it makes the training stages stale.
TRAINING_CODE = (
    "training", "data/shards.py", "evaluation/calibration.py", "evaluation/metrics.py", "images/decode.py",
    "images/filters.py", "images/preprocess.py", "models/architectures.py", "models/bundle.py", "models/engine.py",
    "models/graphs.py", "models/head.py", "models/networks.py", "models/spec.py",
)  # fmt: skip
