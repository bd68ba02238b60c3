import pytest

from .support import QUICK, succeed, write_clients


@pytest.fixture(scope="package")
def data(tmp_path_factory):
    """Three clients of patients. Tests must not change it."""
    return write_clients(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="package")
def trained(tmp_path_factory, data):
    """A finished run with the target c. Tests must not change it."""
    out = tmp_path_factory.mktemp("runs") / "c"
    succeed("train", data, "--target", "c", "--out", out, *QUICK, "--local-steps", 30, "--holdout", 0.2)
    return out
