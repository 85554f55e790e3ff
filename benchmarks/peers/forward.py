"""The bare forward passes of a workspace's network: ready squares through ONNX Runtime, on all cores.

Usage: python forward.py WORKSPACE NAME COUNT. It prints a line of JSON.
"""

import json
import sys
import time

import numpy as np

import vendimia

if __name__ == "__main__":
    engine, count = vendimia.load(sys.argv[2], sys.argv[1]).first.engine, int(sys.argv[3])
    square = np.random.default_rng(0).integers(0, 256, (engine.spec.size, engine.spec.size, 3), np.uint8)
    started = time.monotonic()
    list(engine.run_all([square] * count))
    print(json.dumps({"seconds": round(time.monotonic() - started, 2)}))
