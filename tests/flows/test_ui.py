from threading import Thread
from types import SimpleNamespace

from prefect.settings import PREFECT_API_URL, temporary_settings

from vendimia import progress
from vendimia.flows import ui


def test_a_threads_message_goes_to_the_flows_server(monkeypatch):
    servers, api = [], "http://127.0.0.1:9/api"
    logger = SimpleNamespace(info=lambda *words: servers.append(PREFECT_API_URL.value()))
    monkeypatch.setattr("prefect.get_run_logger", lambda: logger)
    with temporary_settings({PREFECT_API_URL: api}), ui.logged():
        (thread := Thread(target=progress.say, args=["From a worker."])).start()
        thread.join()
    assert servers == [api]
