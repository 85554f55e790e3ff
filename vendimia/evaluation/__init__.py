"""Metrics, calibration, the race, selection and the promotion gate."""
