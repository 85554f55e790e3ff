"""Prefect tasks: one thin task per stage, and the places where a stage can run."""
