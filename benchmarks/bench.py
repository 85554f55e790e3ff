"""Vendimia beside AutoGluon and a plain loop, one command at a time. Leave the machine otherwise idle.

Usage: python benchmarks/bench.py grape.csv logos.csv SCRATCH [CONTEST...]

Without names, it runs the contests that SCRATCH/results.json lacks, so an interrupted run resumes.
"""

import shutil
import sys
from pathlib import Path

import contests
import summary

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


def main(grape: Path, logos: Path, scratch: Path, names: list[str]) -> None:
    known, saved = contests.all_of(grape, logos), scratch / "results.json"
    if not (grape.is_file() and logos.is_file()):
        raise SystemExit("Name both label files: make bench GRAPE=grape.csv LOGOS=logos.csv")
    if unknown := set(names) - set(known):
        raise SystemExit(f"There is no contest '{min(unknown)}'; choose from {', '.join(known)}.")
    results = read_json(saved) if saved.exists() else {}
    download_weights()
    for name in names or [name for name in known if name not in results]:
        shutil.rmtree(scratch / name, ignore_errors=True)
        (scratch / name).mkdir(parents=True)
        results[name] = known[name](scratch / name)
        write_json(saved, results)
        print(name, results[name], file=sys.stderr, flush=True)
    summary.plot(results, scratch / "accuracy.png")
    write_text(scratch / "tables.md", tables := summary.tables(results))
    print(tables)


if __name__ == "__main__":
    main(*(Path(word).resolve() for word in sys.argv[1:4]), sys.argv[4:])
