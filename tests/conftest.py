import os

import pytest
from hypothesis import HealthCheck, settings

# torch reads this when it is first imported, and so do the processes that tests start.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLMC_CACHE", str(tmp_path_factory.mktemp("llmc-cache")))
        yield


@pytest.fixture(scope="session")
def assistant(tmp_path_factory):
    from tests.support.assistants import export_assistant

    return export_assistant(tmp_path_factory.mktemp("assistant"))
