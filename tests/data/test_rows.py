from itertools import islice

import torch

from fedrf.data.rows import TensorRows


def test_a_stream_resumes_anywhere_and_repeats_no_row_within_a_pass():
    rows = TensorRows(torch.arange(10.0)[:, None])
    batches = [batch.index.tolist() for batch in islice(rows.stream(3, seed=1), 8)]
    assert len({row for batch in batches[:3] for row in batch}) == 9
    assert batches[:3] != batches[3:6]
    assert [batch.index.tolist() for batch in islice(rows.stream(3, seed=1, position=4), 4)] == batches[4:]
