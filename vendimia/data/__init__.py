"""From a source to training examples: ingest, prepare, split and oversample."""

# What a shard's bytes depend on.
SHARD_CODE = ("images/decode.py", "images/fingerprint.py", "data/shards.py")
