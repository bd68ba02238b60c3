"""The paper's baselines. Each starts from the product's warm-up and gets as many steps after it as the product does.

AdaBN is a ``Method``. The others exchange per-sample features or moments at every step, which no message of the
product may carry, so they take over from ``source-only`` when its warm-up ends.
"""

from bench.tables.baselines import adabn, autodial, fada, fdan, fdann

METHODS = {"adabn": adabn.AdaBN}
LOCKSTEP = {"autodial": autodial.autodial, "f-dan": fdan.fdan, "f-dann": fdann.fdann, "fada": fada.fada}
BASELINES = [*METHODS, *LOCKSTEP]
