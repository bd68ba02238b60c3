from fedrf.config import Config
from fedrf.federation.schedule import Schedule
from fedrf.methods import method_of


def test_protocols_choose_subsets_and_average_the_classifier_when_they_should():
    sources = tuple("abcde")
    first, second, third = (
        Schedule(
            method_of(
                Config(method="fedrf-adapt", protocol=protocol, rounds=250, warmup=0, local_steps=1, subset_size=2)
            )
        )
        for protocol in ("I", "II", "III")
    )
    assert first.participants(0, sources) == sources
    subsets = {second.participants(index, sources) for index in range(250)}
    assert (len(subsets), {len(subset) for subset in subsets}) == (10, {2})
    assert all("classifier" in second.due(index) for index in range(250))
    assert [index + 1 for index in range(250) if "classifier" in third.due(index)] == [100, 200, 250]
