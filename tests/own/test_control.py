import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fedrf.config import METHODS
from tests.federations import clients, same_weights
from tests.own.parts import adam, datasets, fit, linear, perceptron, with_schedule


class Augmented(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return self.x[row] + 0.1 * torch.randn(6), self.y[row]


class Shuffling(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return ((self.x[row], self.y[row]) for row in torch.randperm(len(self.x)))


KINDS = {
    "tensors": datasets,
    "augmented": lambda: {name: DataLoader(Augmented(*each), 20, True) for name, each in clients(90).items()},
    "stream": lambda: {name: Shuffling(*each) for name, each in clients().items()},
}


def until(last):
    return lambda record: record["round"] < last


@pytest.mark.parametrize(
    ("kind", "method"),
    [*(("augmented", each) for each in METHODS), ("tensors", "fedrf-plus"), ("stream", "fedrf-plus")],
)
def test_a_run_that_stopped_twice_ends_with_the_bits_of_an_unbroken_one(kind, method, tmp_path):
    def run(**control):
        return fit(
            KINDS[kind](), extractor=perceptron(), optimizer=with_schedule, settings={"method": method}, **control
        )

    assert len(run(on_round=until(3), checkpoint=tmp_path).history) == 3
    run(on_round=until(7), checkpoint=tmp_path)
    seen = []
    resumed, unbroken = run(on_round=seen.append, checkpoint=tmp_path), run()
    assert same_weights(resumed.model, unbroken.model)
    assert resumed.history == unbroken.history
    assert resumed.summary == unbroken.summary
    assert seen == unbroken.history[7:]


def test_an_error_in_on_round_leaves_a_checkpoint_of_that_round(tmp_path):
    with pytest.raises(ZeroDivisionError):
        fit(datasets(), on_round=lambda record: 1 / (2 - record["round"]), checkpoint=tmp_path)
    seen = []
    fit(datasets(), on_round=seen.append, checkpoint=tmp_path).save(tmp_path)
    assert seen[0]["round"] == 3


@pytest.mark.parametrize(("answer", "rounds"), [(torch.tensor(False), 1), (None, 8), (0, 8)])
def test_only_false_stops_a_run_and_a_stop_in_the_warm_up_is_told(answer, rounds):
    summary = fit(datasets(), on_round=lambda record: answer).summary
    assert summary["rounds"] == rounds
    assert summary["warnings"] == ["The run stopped in its warm-up, after round 1, so the model is not adapted."] * (
        rounds < 8
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"settings": {"seed": 1}}, "seed was 0 and is now 1"),
        ({"optimizer": with_schedule}, "optimiser was Adam and is now SGD and MultiStepLR"),
        ({"extractor": linear(6, 7)}, "the model of a is not that of the checkpoint"),
        ({"loss": nn.CrossEntropyLoss()}, "the model of a is not that of the checkpoint"),
        ({"data": datasets() | {"b": datasets()["a"]}}, "the data of b has changed"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(change, cause, tmp_path):
    first = {"data": datasets(), "extractor": perceptron(), "optimizer": adam, "checkpoint": tmp_path}
    fit(**first, on_round=until(1))
    with pytest.raises(ValueError, match=cause):
        fit(**first | change)


def test_the_progress_bar_counts_rounds_unless_it_is_turned_off(capsys):
    fit(datasets(), progress=True)
    assert "8/8" in capsys.readouterr().err
    fit(datasets())
    assert not capsys.readouterr().err
