"""The product as users get it."""

import json
import re
import shutil
import sysconfig

import pytest

from tests.bench import ROOT, command


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_from_an_install_and_stays_on_loopback(tmp_path, origin):
    assert shutil.which("strace"), "this drill needs strace"
    command("git", "clone", ROOT, tmp_path / "clone")
    command("python", "-m", "venv", tmp_path / "venv")
    if origin == "wheel":
        command("python", "-m", "build", "--outdir", tmp_path, tmp_path / "clone")
    package = next(tmp_path.glob("*.whl"), f"git+file://{tmp_path}/clone")
    command(tmp_path / "venv/bin/pip", "install", "--no-deps", package)
    shutil.rmtree(tmp_path / "clone")
    # Borrow the dependencies, which are gigabytes. A plain path does not bring the editable install along.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    trace = ("strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind,sendto", "-o", tmp_path / "calls")
    done = command(*trace, tmp_path / "venv/bin/vendimia", "demo", cwd=tmp_path, HF_HUB_OFFLINE="0")
    assert "synthetic" in done.stdout
    assert "is the champion" in done.stdout
    assert len(json.loads((tmp_path / "demo/metrics/demo.json").read_text())["candidates"]) == 3
    calls = (tmp_path / "calls").read_text()
    addresses = set(re.findall(r'(?:connect|sendto)\(.*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_the_compose_file_is_valid_and_publishes_only_on_loopback():
    secrets = dict.fromkeys(("POSTGRES_PASSWORD", "S3_ACCESS_KEY", "S3_SECRET_KEY"), "x")
    config = command("docker-compose", "-f", ROOT / "infra/compose.yaml", "config", "--format", "json", **secrets)
    services = json.loads(config.stdout)["services"]
    assert set(services) == {"prefect", "postgres", "worker", "s3"}
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
