"""Filing a heap of pictures by class, and learning from a person's corrections."""
