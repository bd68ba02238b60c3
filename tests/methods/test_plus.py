import pytest
import torch

from fedrf.adaptation.class_mix import estimate_mix, logit_offsets
from fedrf.adaptation.neighbours import Graph
from fedrf.federation.messages import Request
from fedrf.train import train
from tests.federations import SHIFTED, blobs, clients, federation, fit, same_weights

PAIR = "fedrf-plus", "source-only"
LONGER = {"rounds": 20, "local_steps": 8, "feature_dim": 32, "num_frequencies": 128}


def accuracies(data, *methods):
    return [fit(data, method=method, **LONGER).target_accuracy for method in methods]


def test_a_skewed_target_is_safe_where_plain_alignment_harms_it():
    data = clients(400, columns=300, spread=5.0)
    data["target"] = blobs(400, seed=2, shares=(9, 1, 0), columns=300, spread=5.0)
    settings = LONGER | {"warmup": 0.4, "learning_rate": 0.03}
    plain, aligned, plus = (fit(data, method=name, **settings) for name in ("source-only", "fedrf-adapt", "fedrf-plus"))
    assert aligned.target_accuracy < plain.target_accuracy - 10
    assert plus.target_accuracy > plain.target_accuracy - 2
    assert plus.summary["target_mix"] == pytest.approx([0.9, 0.1, 0], abs=0.1)


def test_an_offset_between_sites_is_undone_and_the_large_change_is_reported():
    data = clients(300) | {"target": blobs(300, seed=2, offset=torch.tensor([2.0, -2, 2, 2, -2, 2]))}
    plus = fit(data, **LONGER)
    assert plus.target_accuracy > 90 > 75 > accuracies(data, "source-only")[0]
    assert "changed" in plus.summary["warnings"][0]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_an_offset_is_undone_though_half_of_the_messages_are_lost(seed):
    assert fit(SHIFTED, message_loss=0.5, rounds=60, warmup=0.5, seed=seed).target_accuracy > 90


@pytest.mark.parametrize("settings", [{}, {"protocol": "II"}, {"protocol": "III"}, {"epochs": 20}, {"holdout": 0.2}])
def test_a_table_without_an_offset_gets_the_model_of_source_only(settings):
    data = clients(300) | {"target": blobs(300, seed=2, shares=(6, 2, 1))}
    plus, plain = (fit(data, method=name, **LONGER | {"local_steps": 3}, **settings) for name in PAIR)
    assert same_weights(plus.model, plain.model)
    assert plus.summary["changed_predictions"] == 0
    assert plus.summary["target_mix"] == pytest.approx([6 / 9, 2 / 9, 1 / 9], abs=0.1)


def test_recentring_a_table_changes_the_scalers_mean_alone():
    plus, plain = (fit(SHIFTED, method=name, **LONGER).model.state_dict() for name in PAIR)
    assert [key for key in plus if not torch.equal(plus[key], plain[key])] == ["scaler.mean"]


def test_recentring_leaves_a_category_alone_however_common_it_is_at_the_target():
    data = {}
    for name, (x, y) in SHIFTED.items():
        flag = torch.arange(len(x)) % 10 < (6 if name == "target" else 3)
        data[name] = torch.cat([x, flag[:, None]], 1), y
    plus, plain = (fit(data, method=name, **LONGER).model.scaler.mean for name in PAIR)
    assert (plus != plain).tolist() == [True] * 6 + [False]


def test_a_tables_sources_get_no_sketch_of_the_target():
    server, engine = federation()
    got = set()

    def exchange(requests):
        codec = server.channel.codec
        got.update(name for name, request in requests.items() if codec.decode(Request, request).sketches)
        return engine(requests)

    list(train(server, exchange))
    assert got == {"target"}


@pytest.mark.parametrize("rows", [36, 400])
def test_without_shift_nothing_is_lost_on_wide_rows(rows):
    wide = {"columns": 256, "spread": 6.0}
    data = clients(rows, **wide) | {"target": blobs(400, seed=2, **wide)}
    plain, plus = accuracies(data, "source-only", "fedrf-plus")
    assert plus > plain - 2


def test_a_rare_class_in_unscaled_columns_is_found_and_scored_on_held_out_rows():
    units = torch.tensor([1e-3, 1, 1e6, 50, 1, 1], dtype=torch.float64)
    data = {name: (x * units + 1e6, y) for name, (x, y) in clients(800, shares=(19, 1)).items()}
    summary = fit(data, holdout=0.25, **LONGER).summary
    assert summary["target_scores"]["balanced_accuracy"] > 80  # Ignoring the rare class gives 50.
    assert summary["target_mix"][1] == pytest.approx(0.05, abs=0.04)
    assert summary["holdout"]["rows"] == pytest.approx(400, abs=4)
    assert summary["holdout"]["auroc"] > 0.9


def test_the_offsets_keep_a_rare_class_from_being_trained_away(monkeypatch):
    monkeypatch.setattr("fedrf.methods.plus.FedRFPlus.least_shift", 0)
    rare = {"shares": (19, 1), "columns": 256, "spread": 8.0}
    data = clients(400, **rare) | {"target": blobs(1500, seed=2, **rare)}

    def rare_rows_found():
        return fit(data, **LONGER).summary["target_scores"]["confusion"][1][1]

    found = rare_rows_found()
    monkeypatch.setattr("fedrf.methods.plus.plan.logit_offsets", lambda labels, counts: torch.zeros(2))
    assert found > 1.1 * rare_rows_found()


def test_the_pseudo_labels_shares_are_kept_out_only_for_a_rare_class():
    labels = torch.eye(2)[[0] * 8 + [1] * 2]
    ratio = torch.tensor([0.21 / 0.81]).log()
    assert not logit_offsets(labels, torch.tensor([500, 500])).any()
    torch.testing.assert_close(logit_offsets(labels, torch.tensor([950, 50])).diff(), ratio)


def test_a_class_too_small_to_sketch_and_missing_from_a_source_is_predicted():
    data = clients(300, spread=0.4)
    data |= {
        "a": blobs(300, seed=0, shares=(1, 1, 0), spread=0.4),
        "b": blobs(300, seed=1, shares=(20, 20, 1), spread=0.4),
    }
    summary = fit(data, **LONGER).summary
    assert summary["source_mix"] == pytest.approx((torch.cat([data["a"][1], data["b"][1]]).bincount() / 600).tolist())
    confusion = torch.tensor(summary["target_scores"]["confusion"])
    assert confusion[2, 2] > 0.8 * confusion[2].sum()


def test_held_out_rows_never_train():
    data = clients()
    first = fit(data, holdout=0.3)
    x, y = data["a"]
    held_out = (torch.arange(len(y)).double() * (5**0.5 - 1) / 2).frac() >= 0.7
    second = fit(data | {"a": (x, torch.where(held_out, (y + 1) % 3, y))}, holdout=0.3)
    assert torch.equal(first.model(x), second.model(x))
    assert second.summary["holdout"]["accuracy"] < first.summary["holdout"]["accuracy"] - 25


def test_an_exact_mix_of_sketches_is_recovered_whatever_the_classifier_predicts():
    per_class = torch.randn(4, 64, generator=torch.Generator().manual_seed(0)) / 8
    rows = per_class[[0] * 700 + [1] * 200 + [2] * 100]
    mix, (low, high) = estimate_mix(per_class, torch.full((4,), 5000), rows, torch.full((4,), 0.25))
    torch.testing.assert_close(mix, torch.tensor([0.7, 0.2, 0.1, 0.0]), atol=1e-3, rtol=0)
    assert ((low <= mix) & (mix <= high)).all()
    assert [float(low[0]), float(high[0])] == pytest.approx([0.25, 0.73], abs=0.01), (
        "from the prediction to two standard errors"
    )


@pytest.mark.parametrize("spread", [4.0, 1e4])
def test_where_classes_overlap_or_are_noise_the_estimate_is_the_sources_mix(spread):
    data = clients(1500, shares=(9, 1), spread=spread)
    summary = fit(data, **LONGER).summary
    assert (summary["target_mix"], summary["target_mix_from"]) == (summary["source_mix"], "sources")
    assert summary["target_mix_interval"][1][0] < 0.1 < summary["target_mix_interval"][1][1]


def test_another_class_mix_is_not_taken_for_an_offset():
    data = clients(1000, shares=(9, 1), spread=2.0) | {"target": blobs(1000, seed=2, shares=(2, 3), spread=2.0)}
    plus, plain = (fit(data, method=name, **LONGER) for name in ("fedrf-plus", "source-only"))
    assert torch.equal(plus.model.scaler.mean, plain.model.scaler.mean)
    assert plus.summary["target_mix"] == pytest.approx([0.4, 0.6], abs=0.1)


def embeddings(seed, *, classes=6, columns=40, drift=0.0, spread=1.6):
    """Narrow rows with many directions. ``drift`` moves each class its own way, which no recentring can undo."""
    x, y = blobs(500, seed=seed, shares=[1] * classes, columns=columns, spread=spread)
    return x + drift * torch.randn(classes, columns, generator=torch.Generator().manual_seed(1))[y], y


def drifted(drift=1.3, **options):
    return {"a": embeddings(0, **options), "b": embeddings(1, **options)} | {
        "target": embeddings(2, drift=drift, **options)
    }


@pytest.mark.parametrize("settings", [{}, {"message_loss": 0.25}])
def test_narrow_embeddings_that_have_drifted_learn_from_their_neighbours(settings):
    plus, plain = (fit(drifted(), method=name, **LONGER, **settings).target_accuracy for name in PAIR)
    assert plus > plain + 4


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"drift": 0.0}, id="no drift"),
        pytest.param({"classes": 2, "columns": 100, "drift": 3.0, "spread": 4.0}, id="two classes"),
    ],
)
@pytest.mark.ci
def test_other_narrow_rows_keep_the_sources_weights(options):
    plus, plain = (fit(drifted(**options), method=name, **LONGER).model for name in PAIR)
    assert same_weights(plus.extractor, plain.extractor)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"columns": 6, "spread": 1.0}, id="few directions"),
        pytest.param({"drift": 3.0, "spread": 4.5}, id="neighbours disagree"),
    ],
)
@pytest.mark.ci
def test_a_drifted_table_gains_without_clear_clusters_too(options):
    plus, plain = (fit(drifted(**options), method=name, **LONGER).target_accuracy for name in PAIR)
    assert plus > plain + 3


def test_a_target_selected_by_a_column_is_not_taken_for_an_offset(monkeypatch):
    x = torch.rand(900, 4, generator=torch.Generator().manual_seed(0))
    y, high = (x[:, 0] + x[:, 1] > x[:, 2] + x[:, 3]).long(), x[:, 0] > 2 / 3
    data = {name: (x[~high][start::2], y[~high][start::2]) for start, name in enumerate("ab")}
    data["target"] = x[high], y[high]
    plus, plain = (fit(data, method=name, **LONGER) for name in PAIR)
    assert same_weights(plus.model, plain.model)
    monkeypatch.setattr("fedrf.methods.plus.normalisation.keeps_its_spread", lambda *_: True)
    assert fit(data, **LONGER).target_accuracy < plain.target_accuracy - 5


def test_one_wild_cell_does_not_hide_an_offset():
    x, y = (each.clone() for each in SHIFTED["target"])
    x[0] = -9999
    assert fit(SHIFTED | {"target": (x, y)}, **LONGER).target_accuracy > 90


def test_neighbours_mend_stray_errors_but_only_where_they_mean_something():
    points, labels = blobs(300, seed=0, spread=0.2)
    guessed = torch.where(torch.arange(300) % 10 == 0, (labels + 1) % 3, labels)
    probabilities = (0.5 * torch.eye(3)[guessed] + 0.5 * torch.eye(3)[labels] * 0.8 + 0.1 / 3).float()
    assert (Graph(points, 3).propagate(probabilities).argmax(1) == labels).float().mean() > 0.98
    unrelated = blobs(300, seed=5)[0]
    torch.testing.assert_close(Graph(unrelated, 3).propagate(probabilities), probabilities)
