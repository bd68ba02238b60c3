"""What a model's file holds: weights, settings and the schema. It never names any code."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import nn

from fedrf.config import ONE_ROUND, Config
from fedrf.data.layout import Layout, Placed
from fedrf.data.options import ReadOptions
from fedrf.data.schema import Schema
from fedrf.errors import InputError
from fedrf.evaluation.priors import Priors
from fedrf.methods import method_of
from fedrf.model.network import Model, build_model
from fedrf.model.parts import OwnParts
from fedrf.model.pooling import Pooling
from fedrf.once.network import OneRoundModel


def model_state(
    model: Model | OneRoundModel,
    config: Config,
    schema: Schema,
    options: ReadOptions,
    priors: Priors | None = None,
    samples: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """``samples`` has the ``shape`` of those that ``fit`` got, and whether they went to an ``own_extractor``."""
    kept = {name: getattr(options, name) for name in ("label", "ignore", "missing", "header")}
    state: dict[str, Any] = {
        "config": asdict(config),
        "schema": schema.state(),
        "options": kept,
        "weights": model.state_dict(),
    }
    state |= {"priors": priors and priors._asdict(), "samples": samples}
    if isinstance(model, OneRoundModel):
        state["features"] = model.fixed.state()
    elif model.blueprint:
        state["blueprint"] = model.blueprint
    return state


def network_of(
    state: dict[str, Any], extractor: nn.Module | None, head: nn.Module | None
) -> tuple[Model | OneRoundModel, Schema]:
    """The inverse of ``model_state``, given the user's modules."""
    samples, blueprint, config = state.get("samples") or {}, state.get("blueprint", {}), Config(**state["config"])
    kind = Placed if samples else Layout if config.method == ONE_ROUND else Schema
    schema = kind.from_state(state["schema"])
    shape, outputs = tuple((blueprint or samples).get("shape", schema.shape)), len(schema.classes)
    if config.method == ONE_ROUND:
        return OneRoundModel.from_state(state, config, outputs, images=len(shape) > 1, extractor=extractor), schema
    pooling = Pooling(*blueprint["pooling"]) if blueprint.get("pooling") else None
    own = OwnParts(extractor=extractor, head=head, pooling=pooling, free_labels=blueprint.get("free_labels", False))
    network = build_model(shape, outputs, config, method_of(config).projection, own=own, pretrained=False)
    network.load_state_dict(state["weights"])
    return network, schema


def check_modules(folder: object, state: Mapping[str, Any], given: Mapping[str, nn.Module | None]) -> None:
    """See that the user has ``given`` just those modules whose weights the file holds."""
    blueprint = state.get("blueprint") or {"extractor": (state.get("samples") or {}).get("own_extractor")}
    needed = [name for name in given if blueprint.get(name)]
    if any(given[name] is None for name in needed):
        arguments = ", ".join(f"{name}=module" for name in needed)
        raise InputError(
            f"{folder} holds the weights of your own network, and no code. Pass --model MODULE:FUNCTION, or call "
            f"fedrf.load(folder, {arguments})."
        )
    for name, module in given.items():
        if module is not None and name not in needed:
            raise InputError(f"The model in {folder} has no {name} of yours. Load it without one.")
