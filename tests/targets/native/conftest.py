from functools import cache

import pytest

from tests.support.native_builds import build, export_native


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    return cache(lambda name: export_native(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    return cache(lambda name: build(tmp_path_factory.mktemp(name), name))
