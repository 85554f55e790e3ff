"""Sorting pictures into a folder per class, and learning from a person's corrections."""
