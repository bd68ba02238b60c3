"""What the baselines share: clients that step together, FedAvg, and a count of what would cross."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from bench.tables.federation import Federation
from fedrf.federation.averaging import Update, average
from fedrf.federation.optimizer import Adam


class Lockstep:
    """A warmed-up federation whose clients may exchange something at every step.

    Bytes are those of the tensors alone, in float32, which flatters the baselines by the size of the headers.
    """

    def __init__(self, federation: Federation) -> None:
        self.server, self.clients = federation.server, federation.engine.clients
        self.sources, self.target = self.server.task.sources, self.server.task.target
        self.models = {name: client.model for name, client in self.clients.items()}
        self.width, self.device = self.server.config.feature_dim, self.models[self.target].device
        torch.manual_seed(self.server.config.seed)
        self._broadcast(self.server.model.weights())

    def count(self, *tensors: Tensor) -> None:
        """These go from one client to the server, or from the server to one client."""
        self.server.channel.traffic["sketch"] += sum(tensor.nbytes for tensor in tensors)

    def relay(self, tensor: Tensor) -> Tensor:
        """A tensor as another client gets it through the server. In the backward pass its gradient goes back."""
        self.count(*[tensor] * (4 if tensor.requires_grad else 2))
        return tensor

    def batch(self, name: str) -> tuple[Tensor, Tensor]:
        """A client's next features, and its cross-entropy (0 for the target)."""
        client = self.clients[name]
        batch = client.feed.next()
        features = client.local.embed(batch.x, client.local.noise)
        return features, features.new_zeros(()) if batch.y is None else client.local.label_loss(features, batch.y)

    def run(
        self,
        loss: Callable[[], Tensor],
        helpers: nn.Module | None = None,
        shares: Callable[[], list[float]] | None = None,
    ) -> None:
        """Minimise the sum of all clients' losses, and average after each round.

        Args:
            loss: One step's sum. No client's weights appear in another's term, except through ``relay``.
            helpers: Further networks to train, which are never averaged.
            shares: Each source's weight in the average, if not FedAvg's.
        """
        schedule, config = self.server.schedule, self.server.config
        everything = nn.ModuleList([*self.models.values(), helpers or nn.Identity()]).to(self.device)
        optimizer = Adam(everything)
        pace = self.clients[self.target].local.pace
        for round_index in range(schedule.warmup_rounds, config.rounds):
            everything.train()
            for _ in range(config.local_steps):
                optimizer.step(loss(), pace * schedule.learning_rate(round_index))
            everything.eval()
            attention = None if shares is None else shares()
            self._average("extractor", (*self.sources, self.target), attention)
            self._average("classifier", self.sources, attention)

    def _average(self, part: str, names: tuple[str, ...], shares: list[float] | None) -> None:
        states = [self.models[name].weights([part]) for name in names]
        rows = [len(self.clients[name].feed) for name in names]
        if shares is not None:  # The shares stand in for rows, in percent, and the target gets an even one.
            rows = [max(1, round(100 * share)) for share in [*shares, 1 / len(self.sources)][: len(names)]]
        if shares is not None and part == "extractor":  # The target needs every source's extractor to weigh it.
            self.server.channel.traffic[part] += sum(value.nbytes for state in states[:-1] for value in state.values())
        self.server.channel.traffic[part] += sum(value.nbytes for state in states for value in state.values())
        self._broadcast(average(list(map(Update, states, rows))))

    def _broadcast(self, weights: Mapping[str, Tensor]) -> None:
        for model in self.models.values():
            model.load_state_dict(weights, strict=False)
        for key, value in weights.items():
            part = key.partition(".")[0]
            self.server.channel.traffic["scaling" if part == "scaler" else part] += value.nbytes * len(self.models)


def entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()


def discriminator(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 64), nn.LeakyReLU(0.2), nn.Linear(64, 1))


def domain_loss(network: nn.Module, source: Tensor, target: Tensor, reversal: float) -> Tensor:
    """How badly ``network`` tells the sides apart. The features get ``-reversal`` times its gradient."""
    both = torch.cat([source, target])
    logits = network(both.detach() - reversal * (both - both.detach())).squeeze(1)
    return nn.functional.binary_cross_entropy_with_logits(
        logits, (torch.arange(len(both), device=both.device) < len(source)).float()
    )
