"""Three small sites, a, b and the target t."""

import numpy as np
import pandas as pd


def table(seed, rows=90):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, 3)).round(3), columns=["u", "v", "w"])


def sites(label, **changes):
    """``label`` makes the label from a site's table. The sites that are named are then changed."""
    frames = {name: table(seed).assign(label=label) for seed, name in enumerate("abt")}
    return {name: changes.get(name, lambda frame: frame)(frame) for name, frame in frames.items()}


def sign(frame):
    return (frame.u > 0).astype(int)


def depth(frame):
    return (20 + 2 * frame.u + frame.v).round(2)


def relabel(names):
    return lambda frame: frame.assign(label=frame.label.map(names))


def at(rows, **values):
    """A change that puts these values into some rows."""

    def change(frame):
        chosen = frame.index.isin(frame.index[rows])
        return frame.assign(**{name: frame[name].astype(object).mask(chosen, value) for name, value in values.items()})

    return change
