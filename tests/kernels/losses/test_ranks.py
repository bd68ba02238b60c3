import sys

import pytest

from ..formulas import finish, start_python


@pytest.mark.ci
def test_two_ranks_equal_one_process(tmp_path):
    loopback = "lo" if sys.platform == "linux" else "lo0"
    code = "from tests.kernels.losses.ranks_worker import main; main({}, {!r})"
    first, second = (
        start_python(code.format(rank, str(tmp_path / "store")), GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1")
        for rank in range(2)
    )
    try:
        assert finish(first)[0].count("check_") == finish(second)[0].count("check_") == 6
    finally:
        second.kill()
