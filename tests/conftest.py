import os
import shutil

import pytest
from hypothesis import settings

# Nothing in the tests may reach a real account, or any host but this one.
for name in [name for name in os.environ if name.startswith(("AWS_", "PREFECT_", "KAGGLE", "VENDIMIA_"))]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="test-access-key",
    AWS_SECRET_ACCESS_KEY="test-secret-key",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    HF_HUB_OFFLINE="1",
    GIT_CONFIG_GLOBAL=os.devnull,
    OMP_NUM_THREADS="1",
)

import vendimia  # noqa: E402, F401 (turns the libraries' analytics off)
from tests import bench, servers  # noqa: E402
from vendimia.data import spark  # noqa: E402
from vendimia.data.synthetic import draw_set  # noqa: E402
from vendimia.layout import Workspace  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """All but the CUDA tests, which `-m gpu` selects, expect the CPU's repeatable results."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(items):
    """The longest files start first, or one worker would end the run alone."""
    items.sort(key=lambda item: item.path.name not in ("test_month.py", "test_sync.py", "test_forgetting.py"))


@pytest.fixture(scope="session", autouse=True)
def own_homes(tmp_path_factory):
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect-home"))
    os.environ["DVC_SITE_CACHE_DIR"] = str(tmp_path_factory.mktemp("dvc-site"))
    yield
    spark.stop()


@pytest.fixture(scope="session")
def leaves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "leaves"
    draw_set(folder, bench.LEAVES)
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory, leaves):
    """A workspace with one registered version of `leaves`. Tests only read it."""
    workspace = Workspace.at(tmp_path_factory.mktemp("trained"))
    bench.run_here(workspace, *bench.TINY, source=str(leaves), name="leaves", only="tiny")
    return workspace


@pytest.fixture(autouse=True)
def without_sorted_features(request):
    """A sort keeps its pictures' features, which would hide the next test's work."""
    folder = request.getfixturevalue("trained").cache / "features" if "trained" in request.fixturenames else None
    before = set(folder.iterdir()) if folder else set()
    yield
    for path in set(folder.iterdir() if folder else ()) - before:
        path.unlink()


@pytest.fixture
def workspace(trained, tmp_path):
    """A copy of `trained` that the test may change, without what other tests' sorts noted there."""
    return Workspace.at(
        shutil.copytree(trained.root, tmp_path / "ws", ignore=shutil.ignore_patterns("answers", "queue"))
    )


@pytest.fixture(scope="session")
def prefect_api(tmp_path_factory):
    with servers.prefect(tmp_path_factory.mktemp("prefect")) as api:
        yield api


@pytest.fixture(scope="session")
def moto_url():
    with servers.moto() as url:
        yield url


@pytest.fixture
def bucket(moto_url, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_url)
    servers.forget_aws_clients()
    yield servers.new_bucket()
    servers.forget_aws_clients()


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """A workspace with a heap of four colours, and only the names of three. Tests only read it."""
    from tests import heaps

    folder = tmp_path_factory.mktemp("colours")
    workspace, settings = Workspace.at(folder / "ws"), heaps.settings(heaps.write_model(folder / "model"))
    heap = heaps.draw(folder / "heap", 30)
    bench.run_here(workspace, *settings, source=str(heap), name="colours", classes=heaps.LISTED)
    return workspace


@pytest.fixture
def named(colours, tmp_path):
    """A copy of `colours` that the test may change."""
    return Workspace.at(shutil.copytree(colours.root, tmp_path / "ws"))
