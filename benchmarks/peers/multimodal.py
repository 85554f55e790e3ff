"""AutoGluon MultiModal, as its tutorial uses it. Runs in its own environment, and prints a line of JSON.

Usage: python multimodal.py fit|predict labels.csv MODEL
"""

import contextlib
import json
import sys
import time

import pandas as pd
from autogluon.multimodal import MultiModalPredictor


def fit(table: pd.DataFrame, model: str) -> dict[str, float]:
    train, val, test = (table[table["split"] == split][["file", "label"]] for split in ("train", "val", "test"))
    predictor = MultiModalPredictor(label="label", path=model, presets="medium_quality")
    predictor.fit(train, tuning_data=val, time_limit=300, seed=0)
    return {"accuracy": float((predictor.predict(test[["file"]]) == test["label"]).mean())}


def predict(table: pd.DataFrame, model: str) -> dict[str, float]:
    predictor = MultiModalPredictor.load(model)
    started = time.monotonic()
    return {"pictures": len(predictor.predict(table[["file"]])), "seconds_after_loading": time.monotonic() - started}


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        result = {"fit": fit, "predict": predict}[sys.argv[1]](pd.read_csv(sys.argv[2]), sys.argv[3])
    print(json.dumps(result))
