"""What pip makes of pyproject.toml. tests/drills/test_installing.py installs it for real."""

import json
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.bench import ROOT, command, environment


def write_empty_wheel(folder, name, version, *requirements):
    metadata = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requirements)]
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(["Metadata-Version: 2.1", *metadata]))
        wheel.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0")


@pytest.mark.drill
def test_pip_resolves_without_constraints_while_boto3_is_ahead_of_aiobotocore(tmp_path):
    (ahead := tmp_path / "ahead").mkdir()
    for version in (f"1.999.{patch}" for patch in range(30)):
        write_empty_wheel(ahead, "botocore", version)
        write_empty_wheel(ahead, "boto3", version, f"botocore>={version},<1.1000")
    command(sys.executable, "-m", "venv", tmp_path / "venv")  # for its old pip, which is the worse at backtracking
    (scratch := tmp_path / "scratch").mkdir()  # where a pip that is killed leaves its downloads
    options = ["--dry-run", "--ignore-installed", "--find-links", ahead, "--report", tmp_path / "report.json"]
    try:
        pip = [tmp_path / "venv/bin/pip", "install", *options, ROOT]
        subprocess.run(pip, env=environment(TMPDIR=str(scratch)), check=True, timeout=300)
    finally:
        shutil.rmtree(scratch)
    chosen = [each["metadata"] for each in json.loads((tmp_path / "report.json").read_bytes())["install"]]
    versions = {canonicalize_name(each["name"]): each["version"] for each in chosen}
    assert {"vendimia", "boto3", "dvc-s3", "s3fs", "aiobotocore"} <= set(versions)
    assert not versions["boto3"].startswith("1.999.")


def pins():
    lines = (line.partition("#")[0].strip() for line in (ROOT / "constraints.txt").read_text().splitlines())
    return {canonicalize_name(each.name): each for each in map(Requirement, filter(None, lines))}


def test_the_constraints_pin_every_dependency_within_its_range():
    project, pinned = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"], pins()
    for requirement in map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["dev"]]):
        bounds = pinned[canonicalize_name(requirement.name)].specifier
        assert {bound.operator for bound in bounds} in ({"=="}, {">=", "<="}), requirement
        assert all(bound.version in requirement.specifier for bound in bounds), requirement


@pytest.mark.drill
def test_every_compiled_package_of_the_constraints_has_a_wheel_for_macos_14(tmp_path):
    compiled = [each for each in distributions() if "none-any" not in (each.read_text("WHEEL") or "none-any")]
    names = {canonicalize_name(each.name) for each in compiled}
    wanted = [
        pin for name, pin in pins().items() if name in names and not name.startswith(("nvidia", "cuda", "triton"))
    ]
    options = ["--dry-run", "--no-deps", "--ignore-installed", "--only-binary", ":all:", "--target", tmp_path]
    command(sys.executable, "-m", "pip", "install", *options, "--platform", "macosx_14_0_arm64", *wanted)
