import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from fedrf.evaluation.tally import add_to_tally, empty_tally, scores_of


def test_scores_from_counts_agree_with_scikit_learn():
    random = torch.Generator().manual_seed(0)
    labels = (torch.rand(2000, generator=random) < 0.1).long()
    logits = torch.randn(2000, 2, generator=random) + torch.eye(2)[labels]
    tally = empty_tally(2)
    for rows in torch.arange(2000).split(300):
        add_to_tally(tally, logits[rows], labels[rows])
    scores = scores_of(tally)
    assert scores["auroc"] == pytest.approx(roc_auc_score(labels, logits[:, 1] - logits[:, 0]), abs=1e-3)
    assert scores["balanced_accuracy"] == pytest.approx(100 * balanced_accuracy_score(labels, logits.argmax(1)))
