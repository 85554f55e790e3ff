"""params.yaml: its schema, and reading and editing it."""
