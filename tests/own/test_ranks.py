from pathlib import Path

import pytest
import torch

from bench.federation.processes import Process
from tests.engines.test_distributed import TORCHRUN
from tests.federations import clients
from tests.own.parts import fit, for_rows, loaders, seeded


@pytest.mark.ci
def test_ranks_that_each_pass_their_own_clients_all_get_the_model_of_one_process(tmp_path):
    Process(
        f"cd {Path(__file__).parents[2]} && {TORCHRUN} 2 -m tests.own.on_ranks {tmp_path}", tmp_path / "log"
    ).check()
    for rank in range(2):
        for case, logits in torch.load(tmp_path / f"{rank}.pt").items():
            alone = fit(loaders(), **seeded(for_rows), settings={"seed": rank if case == "each alone" else 0})
            torch.testing.assert_close(logits, alone.model(clients()["target"][0]), atol=1e-4, rtol=1e-4)
