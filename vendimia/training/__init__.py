"""Augmentation, recipes, the loop and checkpoints. Imports neither Prefect, Spark nor DVC."""
