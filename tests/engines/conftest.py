import pytest

from tests.engines.sites import write_sites


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A folder of CSV files: the sources north and south, and the unlabelled target clinic."""
    return write_sites(tmp_path_factory.mktemp("data"))
