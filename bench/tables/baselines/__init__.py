"""The slides' baselines. Each starts from the product's warm-up and gets as many steps after it as the product does.

AdaBN is a ``Method``. The others exchange per-sample features or moments at every step, which no message of the
product may carry, so they take over from ``source-only`` when its warm-up ends.
"""

from bench.tables.baselines.adabn import AdaBN
from bench.tables.baselines.autodial import autodial
from bench.tables.baselines.fada import fada
from bench.tables.baselines.fdan import fdan
from bench.tables.baselines.fdann import fdann

METHODS = {"adabn": AdaBN}
LOCKSTEP = {"autodial": autodial, "f-dan": fdan, "f-dann": fdann, "fada": fada}
BASELINES = [*METHODS, *LOCKSTEP]
