import pytest

from tests.support.runtime_bundles import WAYS, export_tiny


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Two chunks, at 8t32c and 1t32c. Copy it before changing it."""
    return export_tiny(tmp_path_factory.mktemp("llama"))


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]
