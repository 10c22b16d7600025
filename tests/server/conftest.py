import pytest
from served import serving


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory, tiny_folder):
    home = tmp_path_factory.mktemp("served")
    with serving(
        home, tiny_folder, "--learn", "--body-mb", "1", "--batch", "4", "--queue", "4"
    ) as server:
        server.home = home
        yield server


@pytest.fixture
def server(shared_server, monkeypatch):
    """With an empty memory, `notes`. Commands in the test use its store."""
    monkeypatch.setenv("LOCAS_HOME", str(shared_server.home))
    for memory in shared_server("GET", "")["memories"]:
        shared_server("DELETE", f"/{memory['name']}")
    shared_server("POST", "", 201, json={"name": "notes"})
    return shared_server
