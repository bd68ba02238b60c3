"""What one could have by putting all the sources' rows in one place: scikit-learn's models, with no adaptation."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

from bench.tables.data import load
from fedrf.data.moments import WIDE

LINEAR, BOOSTING = POOLED = "pooled-linear", "pooled-boosting"


@lru_cache(maxsize=2)
def fitted_to_arrays(method: str, root: Path, data: str, target: str, seed: int) -> Any:
    sources = [rows for name, rows in load(root, data).items() if name != target]
    x, y = (np.concatenate([getattr(rows, part) for rows in sources]) for part in "xy")
    if method == LINEAR:
        return make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(x, y)
    # With the default of 255 bins, a run on wide rows takes minutes.
    return HistGradientBoostingClassifier(max_bins=16 if x.shape[1] >= WIDE else 255, random_state=seed).fit(x, y)


def for_tables(method: str, task: str, seed: int) -> Any:
    """It takes a data frame with gaps and text."""
    numbers, texts = make_column_selector(dtype_include="number"), make_column_selector(dtype_exclude="number")
    if method == LINEAR:
        scaled = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
        columns = make_column_transformer((scaled, numbers), (OneHotEncoder(handle_unknown="ignore"), texts))
        return make_pipeline(columns, Ridge() if task == "regression" else LogisticRegression(max_iter=1000))
    codes = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan)
    columns = make_column_transformer((codes, texts), remainder="passthrough")
    boosting = HistGradientBoostingRegressor if task == "regression" else HistGradientBoostingClassifier
    return make_pipeline(columns, boosting(random_state=seed))
