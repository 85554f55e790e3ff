"""Choose the pictures that are most worth labelling, and take the answers."""
