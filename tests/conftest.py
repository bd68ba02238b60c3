import gc
import os

import pytest
import torch

# A T4 or an AMD card takes the reference, so the Triton kernels are interpreted there too. Triton reads this on import.
if not torch.cuda.is_available() or torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Parallel workers share the cores already.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # The garbage collector would walk through all that the libraries define, again and again.


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Three clients of patients. Tests must not change it."""
    from tests.support import write_clients  # Not at the top, since the kernels' tests need no pandas.

    return write_clients(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def trained(tmp_path_factory, data):
    """A finished run with the target c. Tests must not change it."""
    from tests.support import QUICK, succeed

    out = tmp_path_factory.mktemp("runs") / "c"
    succeed("train", data, "--target", "c", "--out", out, *QUICK, "--local-steps", 30, "--holdout", 0.2)
    return out


@pytest.fixture(scope="session")
def odd_names(tmp_path_factory):
    """A finished run whose classes and clients are named like formulas and markup."""
    from tests.support import ODD_NAMES, QUICK, patients, succeed, write_clients

    folder = tmp_path_factory.mktemp("odd")
    frames = {name: patients(seed=seed).replace({"label": ODD_NAMES}) for seed, name in enumerate(["<i>a", "c"])}
    data = write_clients(folder / "data", frames)
    succeed("train", data, "--target", "c", "--out", folder, *QUICK, "--overwrite", "--local-steps", 30)
    return folder
