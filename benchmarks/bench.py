"""Every figure of docs/results.md and docs/studies.md, one command at a time. Leave the machine otherwise idle.

Usage: python benchmarks/bench.py DATA SCRATCH [PATTERN...]

Without patterns, it runs the contests that SCRATCH/results.json lacks for this commit, so an interrupted run resumes.
"""

import fnmatch
import shutil
import subprocess
import sys
import time
import traceback
from pathlib import Path

import contests
import summary
from measuring import isolate

from vendimia.config.params import TEMPLATE, load_params
from vendimia.files import read_json, write_json, write_text
from vendimia.models.architectures import find
from vendimia.training.weights import spec_of


def download_weights() -> None:
    """Into Hugging Face's cache, where all the contestants find them."""
    params = load_params(TEMPLATE)
    keys = [key for key, each in params.candidates.items() if {"quick", "default", "best"} & set(each.presets)]
    specs = [spec_of(each) for key in keys for each in (params.candidates[key], *params.members(key).values())]
    for architecture, size in {spec.architecture: spec.size for spec in specs}.items():
        find(architecture).download(size)


def commit() -> str:
    """The last one that changed the product, so that to write the figures down does not outdate them."""

    def git(*words: str) -> str:
        command = ["git", *words, "--", "vendimia", "flows", "tasks", "constraints.txt"]
        return subprocess.run(command, cwd=contests.HERE.parent, check=True, capture_output=True, text=True).stdout

    return git("log", "-1", "--format=%h").strip() + "-dirty" * bool(git("status", "--porcelain"))


def main(data: Path, scratch: Path, patterns: list[str]) -> None:
    known, saved = contests.all_of(data, scratch), scratch / "results.json"
    if not (data / "grape.csv").is_file():
        raise SystemExit("Name the folder of pictures that docs/results.md describes: make bench DATA=FOLDER")
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(known, pattern)]:
        raise SystemExit(f"There is no contest '{unknown[0]}'; choose from {', '.join(known)}.")
    results, failed = read_json(saved) if saved.exists() else {}, []
    download_weights()
    isolate()
    chosen = [name for pattern in patterns for name in fnmatch.filter(known, pattern)]
    for name in chosen or [name for name in known if results.get(name, {}).get("commit") != commit()]:
        shutil.rmtree(folder := scratch / name, ignore_errors=True)
        folder.mkdir(parents=True)
        started, made = time.monotonic(), {"commit": commit()}
        try:
            results[name] = made | {"figures": known[name](folder), "seconds": round(time.monotonic() - started)}
        except Exception:
            traceback.print_exc()
            failed.append(name)
            continue
        write_json(saved, results)
        print(name, results[name], file=sys.stderr, flush=True)
        for large in (path for path in folder.iterdir() if path.is_dir() and name not in contests.KEPT):
            shutil.rmtree(large)
    figures = {name: results[name]["figures"] for name in known if name in results}
    summary.plot(figures, scratch / "accuracy.png")
    commits = ", ".join(sorted({each["commit"] for each in results.values()}))
    write_text(scratch / "tables.md", tables := f"Measured at {commits}.\n\n{summary.tables(figures)}\n")
    print(tables)
    if failed:
        raise SystemExit(f"These failed, and their logs are in {scratch}: {', '.join(failed)}.")


if __name__ == "__main__":
    main(*(Path(word).resolve() for word in sys.argv[1:3]), sys.argv[3:])
