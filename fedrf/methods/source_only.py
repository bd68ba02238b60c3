"""``source-only``: FedAvg on the sources' labels from the first round to the last."""

from fedrf.federation.method import Method


class SourceOnly(Method):
    adapts = False
