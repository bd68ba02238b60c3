from pathlib import Path

import pytest

from tests.simulated_device import run_isolated


@pytest.mark.ci
def test_training_prediction_and_the_baselines_on_a_second_device():
    run_isolated(Path(__file__).with_name("simulated_training.py"))
