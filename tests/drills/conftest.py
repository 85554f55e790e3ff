import pytest

from tests import servers
from tests.bench import wait_for
from vendimia import storage
from vendimia.errors import TransientError


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "drills":
            item.add_marker(pytest.mark.drill)


@pytest.fixture
def seaweed(tmp_path_factory, monkeypatch):
    server = servers.Seaweed(tmp_path_factory.mktemp("seaweed"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    servers.forget_aws_clients()
    server.start()
    yield server
    server.stop()
    servers.forget_aws_clients()


@pytest.fixture
def s3(seaweed):
    """A new bucket on SeaweedFS, once it takes writes."""

    def ready():
        try:
            with storage.aws_errors("SeaweedFS"):
                storage.write(f"{(bucket := servers.new_bucket())}/ready", b"x")
        except TransientError:
            return None
        return bucket

    return wait_for(ready, pause=1)
