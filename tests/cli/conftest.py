import pytest

from tests.support import scripted_worker


@pytest.fixture
def workers(monkeypatch, tmp_path):
    return scripted_worker.install(monkeypatch, tmp_path)


@pytest.fixture
def call(capsys):
    """Calls an entry point in this process, and gives its exit status, stdout and stderr."""

    def call(entry, *arguments):
        return entry([str(argument) for argument in arguments]), *capsys.readouterr()

    return call


@pytest.fixture
def refused(call):
    """The one line with which a command gives up."""

    def refused(entry, *arguments, status=2):
        got, out, err = call(entry, *arguments)
        assert (got, out) == (status, "")
        (line,) = err.splitlines()
        return line

    return refused


@pytest.fixture
def tokens(tmp_path):
    path = tmp_path / "prompt.txt"
    path.write_text("1, 2, 3\n")
    return path
