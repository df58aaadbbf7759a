import pytest

from tests.support.serving import serving


@pytest.fixture(scope="session")
def server(assistant, tmp_path_factory):
    with serving(assistant.path, tmp_path_factory.mktemp("server"), "--model-name", "tiny", "--max-queue", "2") as up:
        yield up
