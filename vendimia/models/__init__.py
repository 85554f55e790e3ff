"""Architectures, bundles and prediction. Imports neither Prefect, Spark nor DVC."""

# What a backbone's output depends on. A change to any of it outdates the cached graphs and features.
BACKBONE_CODE = (
    "images/decode.py", "images/filters.py", "images/preprocess.py", "models/architectures.py", "models/engine.py",
    "models/graphs.py", "models/networks.py", "models/pooling.py", "models/quantising.py",
)  # fmt: skip
