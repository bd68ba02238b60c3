import pytest

from fedrf.config import Config


@pytest.mark.parametrize(
    "setting", [{"rounds": 0}, {"rounds": 2.5}, {"method": "x"}, {"warmup": 1}, {"learning_rate": float("nan")}]
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Config(**setting)
