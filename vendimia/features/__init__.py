"""Augmentation, and a backbone's features, computed once and cached."""
