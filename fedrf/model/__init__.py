"""The network that a client trains, its layers, and its scores."""

from fedrf import _forward

# A model that was saved whole with torch.save may look for these classes here.
__getattr__ = _forward(Model="model.network", Projection="methods.tca")
