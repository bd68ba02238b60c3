import pytest
import torch

import fedrf_kernels as fk


def errors(x, y, count, **options):
    values = torch.stack([fk.rf_mmd(x, y, num_frequencies=count, seed=seed, **options) for seed in range(1, 201)])
    return (values - fk.mmd(x, y, **options)).abs()


@pytest.mark.parametrize(
    ("dim", "shift", "options"),
    [(8, 0.5, {}), (8, 0.0, {"kernel": "matern32"}), (2, 3.0, {"bandwidth": 0.3}), (1, 1.0, {"bandwidth": [0.1, 2.0]})],
)
def test_the_suggestion_covers_the_error_without_great_waste(dim, shift, options):
    x, y = torch.randn(60, dim), torch.randn(50, dim) + shift
    allowed = 0.2 * float(fk.mmd(x, y, **options))
    count = fk.suggest_num_frequencies(x, y, error=allowed, **options)
    assert fk.suggest_num_frequencies(x, y, error=0.2, relative=True, **options) == pytest.approx(count, rel=0.3)
    assert (errors(x, y, count, **options) <= allowed).float().mean() >= 0.95
    assert (errors(x, y, count // 8, **options) <= allowed).float().mean() < 0.95


@pytest.mark.filterwarnings("ignore:fedrf. the bandwidth")
def test_without_data_it_covers_the_worst_case():
    x, y = torch.zeros(1, 1), torch.full((1, 1), 50.0)
    assert (errors(x, y, fk.suggest_num_frequencies(error=0.2), bandwidth=1.0) <= 0.2).float().mean() >= 0.95


@pytest.mark.parametrize("options", [{"error": 0}, {"error": 0.1, "confidence": 1}, {"error": 0.1, "relative": True}])
def test_bad_requests_are_refused(options):
    with pytest.raises(ValueError, match=r"error must|relative"):
        fk.suggest_num_frequencies(**options)
