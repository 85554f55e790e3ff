"""Architectures, bundles and prediction. Imports neither Prefect, Spark nor DVC."""
