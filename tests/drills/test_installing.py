"""The product as users get it: by pip's own resolver, into a fresh environment, without constraints.txt."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.bench import BIN, ROOT, command, environment, rows
from vendimia import storage


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """The last commit, as a wheel and as a Git URL."""
    folder = tmp_path_factory.mktemp("packages")
    command("git", "clone", ROOT, folder / "clone")
    command("python", "-m", "build", "--outdir", folder, folder / "clone")
    return {"wheel": next(folder.glob("*.whl")), "git": f"git+file://{folder}/clone"}


@pytest.fixture
def venv(request, tmp_path):
    """With the pip that Python brings, or the newest. It grows to 7 GB, so it is deleted whatever happens."""
    folder = tmp_path / "venv"
    command(sys.executable, "-m", "venv", folder)
    if request.param == "newest":
        command(folder / "bin/python", "-m", "pip", "install", "--upgrade", "pip")
    yield folder
    shutil.rmtree(folder)


def pip_install(venv, *args, seconds):
    # The downloads of a pip that is killed then go with the environment.
    subprocess.run([venv / "bin/pip", "install", *args], env=environment(TMPDIR=str(venv)), check=True, timeout=seconds)


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.parametrize("venv", ["bundled", "newest"], indirect=True)
def test_pip_resolves_in_two_minutes(packages, venv, origin):
    pip_install(venv, "--dry-run", "--report", venv / "report.json", packages[origin], seconds=120)
    chosen = {each["metadata"]["name"] for each in json.loads((venv / "report.json").read_bytes())["install"]}
    assert {"vendimia", "torch", "boto3", "s3fs"} <= chosen


@pytest.mark.parametrize(("venv", "origin"), [("bundled", "wheel"), ("newest", "git")], indirect=["venv"])
def test_an_install_runs_the_demo_on_loopback_and_reaches_s3(packages, venv, origin, tmp_path, bucket):
    assert shutil.which("strace"), "this drill needs strace"
    pip_install(venv, "--no-compile", packages[origin], seconds=1200)
    command(venv / "bin/pip", "check")
    path = os.pathsep.join([str(venv / "bin"), *(each for each in os.get_exec_path() if each != str(BIN))])

    trace = ("strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind,sendto", "-o", tmp_path / "calls")
    done = command(*trace, "vendimia", "demo", cwd=tmp_path, PATH=path, HF_HUB_OFFLINE="0")
    assert "synthetic" in done.stdout
    assert "is the champion" in done.stdout
    assert len(json.loads((tmp_path / "demo/metrics/demo.json").read_text())["candidates"]) == 3
    calls = (tmp_path / "calls").read_text()
    addresses = set(re.findall(r'(?:connect|sendto)\(.*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

    # The model comes from S3 through DVC and aiobotocore, and the picture through s3fs.
    demo = tmp_path / "demo"
    command("dvc", "remote", "add", "-d", "store", f"{bucket}/dvc", cwd=demo, PATH=path)
    command("dvc", "push", cwd=demo, PATH=path)
    shutil.rmtree(demo / ".dvc/cache")
    storage.copy(str(demo / ".pictures/rot/leaf-0000.jpg"), f"{bucket}/leaf.jpg")
    [row] = rows(command("vendimia", "predict", "demo", f"{bucket}/leaf.jpg", cwd=demo, PATH=path).stdout)
    assert row["label"] == "rot"


def test_the_compose_file_is_valid_and_publishes_only_on_loopback():
    secrets = dict.fromkeys(("POSTGRES_PASSWORD", "S3_ACCESS_KEY", "S3_SECRET_KEY"), "x")
    config = command("docker-compose", "-f", ROOT / "infra/compose.yaml", "config", "--format", "json", **secrets)
    services = json.loads(config.stdout)["services"]
    assert set(services) == {"prefect", "postgres", "worker", "s3"}
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
