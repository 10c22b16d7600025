import pytest

from locas.resident import client
from locas.store.store import Store


@pytest.fixture(autouse=True)
def residents(home, monkeypatch):
    """`ask` leaves a process running, as it does by default, until the test ends."""
    monkeypatch.delenv("LOCAS_NO_RESIDENT")
    monkeypatch.setenv("LOCAS_KEEP_ALIVE", "120")  # in case the test run is killed
    yield
    client.stop(Store(home))
