import pytest


@pytest.fixture(scope="session")
def module_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def private_cache(module_cache, monkeypatch):
    monkeypatch.setenv("STRATA_CACHE", str(module_cache))
