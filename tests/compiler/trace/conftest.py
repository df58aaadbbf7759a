import shutil

import pytest

from tests.support.models import tiny_model


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("traced") / "llama")


@pytest.fixture
def copied(llama, tmp_path):
    """A copy of `llama` to edit."""
    return shutil.copytree(llama, tmp_path / "model")
