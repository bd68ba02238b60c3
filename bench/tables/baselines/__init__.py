"""The slides' baselines. Each starts from the product's warm-up and gets as many steps after it as the product does."""

from bench.tables.baselines.adabn import adabn
from bench.tables.baselines.autodial import autodial
from bench.tables.baselines.fada import fada
from bench.tables.baselines.fdan import fdan
from bench.tables.baselines.fdann import fdann

BASELINES = {"adabn": adabn, "autodial": autodial, "f-dan": fdan, "f-dann": fdann, "fada": fada}
