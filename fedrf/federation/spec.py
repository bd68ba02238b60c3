"""What the messages of one run may hold."""

import torch

from fedrf.config import Config
from fedrf.federation.messages import Layout
from fedrf.federation.sketches import num_groups
from fedrf.model.network import Model
from fedrf.model.scaling import MOMENTS, Scaler
from fedrf.model.scoring import empty_tally


def message_layout(model: Model, config: Config) -> Layout:
    """An example of every tensor that a client or the server may send. Anything else is refused on receipt."""
    classes = model.classifier.out_features
    groups = num_groups(config, classes)
    layout = model.weights() | {
        "sketch": torch.empty(groups, 2 * config.num_frequencies, device="meta"),
        "counts": torch.empty(groups, dtype=torch.int64),
        "rows": torch.empty((), dtype=torch.int64),
        "loss": torch.empty(()),
        "tally": empty_tally(classes),
        "mix": torch.empty(classes),
        "changed": torch.empty(()),
    }
    if isinstance(model.scaler, Scaler):
        layout["moments"] = torch.empty(MOMENTS, len(model.scaler.mean), dtype=torch.float64)
    return layout
