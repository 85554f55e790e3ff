"""Trials of whether the reported scores hold on fresh pictures. Each prints one line of docs/results.md.

Usage: python benchmarks/honest_scores.py TRIAL SCRATCH INPUT...

    edited FOLDER          class folders, published with three edited copies of each picture; three draws
    leaves grape.csv       without its groups and splits
    raw FOLDER             as it is
    burst FOLDER           2,000 alike frames beside 20 distinct pictures of their class
    rare FOLDER            ten pictures of each class in turn, against up to 2,000 of the others
"""

import csv
import io
import random
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean

from common import metrics, pictures, predict, read_labels, vendimia, write_labels
from PIL import Image, ImageEnhance, ImageOps

rng = random.Random(0)


def run(scratch, name, source, preset="quick"):
    """Returns the manifest."""
    source = write_labels(scratch / f"{name}.csv", source) if isinstance(source, list) else source
    vendimia(scratch / "ws", "run", source, "--name", name, "--preset", preset)
    return list(csv.DictReader(io.StringIO(vendimia(scratch / "ws", "manifest", name))))


def leaked(manifest, subject):
    """The share of the held-out pictures whose subject is in training too."""
    used = [row for row in manifest if row["status"] == "ok" and row["file"] in subject]
    trained = {subject[row["file"]] for row in used if row["split"] == "train"}
    return fmean(subject[row["file"]] in trained for row in used if row["split"] != "train")


def accuracy(rows, labels):
    return fmean(row["label"] == label for row, label in zip(rows, labels, strict=True))


def edited(scratch, folder):
    for draw in range(3):
        originals = rng.sample(pictures(folder), 500)
        aside, rows, subject = originals[:100], [], {}
        for row in originals[100:]:
            image = Image.open(row["file"]).convert("RGB")
            cropped = ImageOps.crop(image, min(image.size) // 12)
            turned = image.rotate(rng.uniform(10, 25), Image.Resampling.BICUBIC)
            for view in (image, ImageOps.mirror(image), turned, ImageEnhance.Brightness(cropped).enhance(1.2)):
                view.save(file := scratch / f"{rng.getrandbits(48):012x}.jpg", quality=90)
                rows.append(row | {"file": str(file)})
                subject[str(file)] = row["file"]
        leak, test = leaked(run(scratch, name := f"edited{draw}", rows), subject), metrics(scratch / "ws", name)["test"]
        fresh = accuracy(aside, [each["label"] for each in predict(scratch / "ws", name, aside)])
        reported = f"{test['accuracy']:.1%} ({test['accuracy_low']:.0%}-{test['accuracy_high']:.0%})"
        print(f"{leak:.1%} leak; reports {reported}; {fresh:.0%} on the originals set aside", flush=True)


def leaves(scratch, table):
    rows = read_labels(table)
    manifest = run(scratch, "leaves", [{"file": row["file"], "label": row["label"]} for row in rows])
    leaf = {row["file"]: row["group"] for row in rows if "healthy" not in row["label"]}
    sides = [(leaf[row["file"]], row["split"] == "train") for row in manifest if row["file"] in leaf]
    trained, held = ({name for name, is_trained in sides if is_trained == side} for side in (True, False))
    print(
        f"{len(held & trained) / len(held):.1%} of held-out leaves leak; {len({r['group'] for r in manifest})} groups"
    )


def raw(scratch, folder):
    manifest = run(scratch, "raw", folder)
    sizes = Counter(row["group"] for row in manifest)
    print(f"{fmean(sizes[row['group']] <= 10 for row in manifest):.1%} in groups of ten or fewer")
    print(Counter(row["status"] for row in manifest))


def burst(scratch, folder):
    everything = pictures(folder)
    first, second = (rng.sample([r for r in everything if r["label"] == everything[at]["label"]], 21) for at in (0, -1))
    image, frames = Image.open(first[0]["file"]).convert("RGB"), []
    for number in range(2000):
        moved = image.rotate(rng.uniform(-0.5, 0.5), Image.Resampling.BICUBIC, translate=(rng.uniform(-1, 1), 0))
        ImageEnhance.Brightness(moved).enhance(rng.uniform(0.95, 1.05)).save(file := scratch / f"frame{number}.jpg")
        frames.append(first[0] | {"file": str(file)})
    manifest, distinct = run(scratch, "burst", frames + first[1:] + second), {row["file"] for row in first[1:]}
    print(Counter(row["split"] for row in manifest if row["file"] in distinct), "of the distinct pictures")
    print(Counter((row["split"], row["repeats"]) for row in manifest if row["file"] not in distinct))


def rare(scratch, folder):
    everything = pictures(folder)
    for number, label in enumerate(sorted({row["label"] for row in everything})[:3]):
        ours = [row | {"label": "rare"} for row in everything if row["label"] == label]
        others = [row | {"label": "common"} for row in everything if row["label"] != label]
        ours, others = (rng.sample(rows, len(rows)) for rows in (ours, others))
        run(scratch, f"rare{number}", ours[:10] + others[:2000])
        fresh, usual = (predict(scratch / "ws", f"rare{number}", rows) for rows in (ours[10:160], others[2000:2300]))
        denied = fmean((each["label"], each["status"]) == ("common", "ok") for each in fresh)
        named, filed = fmean(e["label"] == "rare" for e in fresh), fmean(e["status"] == "ok" for e in usual)
        print(
            f"{label}: {denied:.0%} denied, {named:.0%} named; {filed:.0%} of fresh common pictures are ok", flush=True
        )


if __name__ == "__main__":
    trial, place, *inputs = sys.argv[1:]
    Path(place).mkdir(parents=True, exist_ok=True)
    trials = {each.__name__: each for each in (edited, leaves, raw, burst, rare)}
    trials[trial](*(Path(each).resolve() for each in (place, *inputs)))
