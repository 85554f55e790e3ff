"""`quick`, `default` and a plain script on many data sets. It prints the suite's table of docs/results.md.

Usage: python benchmarks/suite.py DATA SCRATCH val|test [SET...]

A set is DATA/SET.csv, DATA/SET/labels.csv or the class folders in DATA/SET. Choose on `val`: the script then learns
from the training split, as Vendimia does. For `test` it learns from validation too, as its user would let it.
"""

import os
import resource
import sys
import time
from pathlib import Path
from statistics import fmean

import numpy as np
from common import metrics, vendimia
from sklearn.linear_model import LogisticRegression

from vendimia import load
from vendimia.data.records import TEST, TRAIN, VAL, Example
from vendimia.data.shards import Pictures
from vendimia.features.extraction import Features
from vendimia.layout import Workspace
from vendimia.models.head import unit
from vendimia.models.task import SingleLabel
from vendimia.tables import read_rows

TUNED_ON = "grape logos tomato apple-single apple-joined caltech cifar-tail waste steel solar blood blood-small"
UNOPENED = "aerial xray"  # no choice was made with a look at these
TIMED_PICTURES = 40


def source(data, name):
    return next(path for path in (data / f"{name}.csv", data / name / "labels.csv", data / name) if path.exists())


def processor_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cold_run(workspace, table, preset, split):
    started = processor_seconds()
    vendimia(workspace.root, "run", table, "--name", "set", "--preset", preset)
    return metrics(workspace.root, "set")[split] | {"seconds": processor_seconds() - started}


def plain_script(workspace, split):
    """SigLIP 2's pooled vectors and logistic regression, with the better of plain and balanced class weights.

    The vectors lead `default`'s features, so they come from its cache. Its time is that of the fit, and of as many
    passes as there are pictures, at the rate of a few that are timed.
    """
    paths, engine = workspace.dataset("set"), load("set", workspace.root).model.networks[-1].engine
    examples, pictures = read_rows(paths.examples, Example), Pictures.at(paths.shards)
    found = Features(engine, pictures, workspace.cache, "script").of([(each.hash, 0) for each in examples])
    features = np.array(list(found), np.float32)
    vectors, labels = unit(features[:, : engine.spec.pooled(features.shape[1])]), [each.label for each in examples]
    labels, splits = np.array(labels), np.array([each.split for each in examples])
    learnt, scored = np.isin(splits, [TRAIN, VAL] if split == TEST else [TRAIN]), splits == split

    started = time.process_time()
    for each in examples[:TIMED_PICTURES]:
        engine.run(engine.spec.pixels(pictures[each.hash]))
    passes, scores = (time.process_time() - started) * len(examples) / TIMED_PICTURES, []
    for weights in (None, "balanced"):
        started = time.process_time()
        model = LogisticRegression(alpha=0.01, class_weight=weights, max_iter=1000).fit(vectors[learnt], labels[learnt])
        found = SingleLabel.metrics(labels[scored].tolist(), model.predict(vectors[scored]).tolist())
        scores.append(found | {"seconds": passes + time.process_time() - started})
    return max(scores, key=mean_score)


def mean_score(scores):
    return (scores["accuracy"] + scores["macro_f1"]) / 2


def cells(scores):
    both = [f"{scores['accuracy']:.1%}, {scores['macro_f1']:.1%}"]
    if "unsure" in scores:
        both.append(f"{1 - scores['unsure']:.0%}, {scores['error_when_ok'] or 0:.1%}")
    return [*both, f"{scores['seconds']:.0f} s"]


def main(data, scratch, split, names):
    os.environ.pop("VENDIMIA_CACHE", None)
    headings = [f"{who}: {what}" for who in ("quick", "default") for what in ("accuracy, F1", "ok, wrong", "time")]
    print("| Set | Scored |", " | ".join(headings), "| script: accuracy, F1 | script: time |")
    defaults, scripts = [], []
    for name in names:
        workspaces = {preset: Workspace.at(scratch / f"{name}-{preset}") for preset in ("quick", "default")}
        quick, default = (cold_run(place, source(data, name), preset, split) for preset, place in workspaces.items())
        defaults.append(default)
        scripts.append(plain_script(workspaces["default"], split))
        row = [name, default["pictures"], *cells(quick), *cells(default), *cells(scripts[-1])]
        print("|", " | ".join(map(str, row)), "|", flush=True)

    errors = [fmean(1 - mean_score(each) for each in side) for side in (defaults, scripts)]
    gaps = [mean_score(ours) - mean_score(theirs) for ours, theirs in zip(defaults, scripts, strict=True)]
    ok = [each["pictures"] * (1 - each["unsure"]) for each in defaults]
    wrong = np.average([each["error_when_ok"] or 0 for each in defaults], weights=ok)
    print(f"`default` makes {errors[0] / errors[1]:.2f} of the script's errors; its lowest lead is {min(gaps):+.1%}.")
    print(f"Of all its ok answers, {wrong:.1%} are wrong.")


if __name__ == "__main__":
    folder, place, scored_split, *sets = sys.argv[1:]
    main(Path(folder).resolve(), Path(place).resolve(), scored_split, sets or f"{TUNED_ON} {UNOPENED}".split())
