import pytest

from support.servers import serving


@pytest.fixture(scope="session")
def shared_server(tiny, tiny_drafter):
    # What Kubernetes injects for a Service named draftline must not be taken for a setting.
    injected = {"DRAFTLINE_PORT": "tcp://127.0.0.1:50051", "DRAFTLINE_SERVICE_HOST": "127.0.0.1"}
    with serving(
        tiny, "--draft-model", tiny_drafter, "--backend", "cpu", "--speculation", "ladder", env=injected
    ) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.wait_until_idle()
