"""From a source to training examples: ingest, prepare, split and oversample."""
