"""Servers on loopback, each stopped when its block ends."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer

from tests.bench import environment, wait_for
from vendimia import storage
from vendimia.flows.server import is_up
from vendimia.processes import free_port


@contextlib.contextmanager
def process(*args, log=os.devnull, cwd=None, **env):
    with open(log, "a") as output:  # noqa: PTH123
        child = subprocess.Popen(
            list(map(str, args)), env=environment(**env), stdout=output, stderr=output, cwd=cwd, start_new_session=True
        )
    try:
        yield child
    finally:
        kill(child)


def kill(child):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def prefect(folder):
    port = free_port()
    options = ("--host", "127.0.0.1", "--port", port, "--analytics-off", "--no-ui")
    with process("prefect", "server", "start", *options, log=folder / "log", PREFECT_HOME=str(folder)):
        wait_for(lambda: is_up(f"http://127.0.0.1:{port}/api"), pause=0.5)
        yield f"http://127.0.0.1:{port}/api"


@contextlib.contextmanager
def moto():
    port = free_port()
    with process("moto_server", "-H", "127.0.0.1", "-p", port, MOTO_IAM_LOAD_MANAGED_POLICIES="true"):
        wait_for(lambda: listens(port))
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def webhook(refusals=()):
    """Its address, and the `text` of each message so far. It first answers with the statuses in `refusals`."""
    messages = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            text = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"]
            if not refusals:
                messages.append(text)
            self.send_response(refusals.pop() if refusals else 200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", messages
        server.shutdown()


def forget_aws_clients():
    """A client keeps the address and the keys that it started with."""
    from vendimia.s3 import S3

    S3.clear_instance_cache()
    storage.aws_client.cache_clear()


def new_bucket():
    name = f"b{uuid.uuid4().hex[:12]}"
    storage.aws_client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"


class Seaweed:
    """A real S3 server that can be stopped and started again on the same data."""

    def __init__(self, folder):
        assert shutil.which("weed"), "`make tools` installs SeaweedFS"
        self.folder, self._stack = folder, contextlib.ExitStack()
        self.ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        self.url = f"http://127.0.0.1:{self.ports['s3.port']}"
        keys = {"accessKey": os.environ["AWS_ACCESS_KEY_ID"], "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
        identity = {"name": "t", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def start(self):
        options = (
            f"-dir={self.folder} -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3 -s3.port.iceberg=0 "
            f"-s3.config={self.folder}/s3.json -master.volumeSizeLimitMB=64 -volume.max=200"
        )
        ports = [f"-{name}={port}" for name, port in self.ports.items()]
        self._stack.enter_context(process("weed", "server", *options.split(), *ports, log=self.folder / "log"))
        wait_for(lambda: listens(self.ports["s3.port"]))

    def stop(self):
        self._stack.close()
