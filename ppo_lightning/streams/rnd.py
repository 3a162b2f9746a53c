from collections.abc import Sequence
from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.advantages import GAE
from ppo_lightning.agents.encoders import default_encoder
from ppo_lightning.agents.passes import in_micro_batches, micro_batch_size
from ppo_lightning.agents.set_encoders import default_set_encoder
from ppo_lightning.agents.set_normalizer import SetNormalizer
from ppo_lightning.agents.tower import Tower
from ppo_lightning.batch import by_team, unpack
from ppo_lightning.errors import require_range
from ppo_lightning.runtime.moments import RunningMoments
from ppo_lightning.spaces import Entry, SetEntry, Spaces, require_entries
from ppo_lightning.streams.stream import Stream
from ppo_lightning.transforms import ScaleRewards, Transform
from ppo_lightning.transforms.standardizing import standardized

STREAM = "novelty"
LIMIT = 5.0


class RND(Transform):
    """Random network distillation (Burda et al., arXiv 1810.12894): pays for unfamiliar states.

    ``novelty = mean((predictor(next_observation) - target(next_observation))**2)``

    The target is a fixed random network, which the predictor learns to copy. Novelty, standardised
    within each rollout, is the reward of a stream of that name, whose return is scaled and ignores
    episodes' ends. A ``novelty`` among the algorithm's own ``streams`` takes its place.

    Args:
        weight: The stream's weight.
        gamma: The stream's discount.
        features: The width of both networks' layers.
        entries: The observation entries that count. By default all do.
    """

    needs_next_observations = True

    def __init__(
        self,
        weight: float = 0.5,
        gamma: float = 0.99,
        features: int = 128,
        entries: Sequence[str] = (),
    ) -> None:
        super().__init__()
        require_range("features", features, 1)
        self.features = features
        self.entries = list(entries)
        stream = Stream(weight, estimator=GAE(gamma), transforms=[ScaleRewards()], episodic=False)
        self.own_streams: Any = nn.ModuleDict({STREAM: stream})

    @property
    def weight(self) -> Tensor:
        return self.own_streams[STREAM].weight

    @weight.setter
    def weight(self, value: float) -> None:
        self.weight.fill_(value)

    @property
    def gamma(self) -> float:
        return self.own_streams[STREAM].estimator.gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self.own_streams[STREAM].estimator.gamma = value

    def _live_arguments(self) -> dict[str, object]:
        return {"gamma": self.gamma}

    def build(self, spaces: Spaces) -> None:
        require_entries("entries", self.entries, [entry.name for entry in spaces.observation])
        entries = [e for e in spaces.observation if not self.entries or e.within(self.entries)]
        self.boxes = [entry.name for entry in entries if not entry.categorical]
        self.moments: Any = nn.ModuleList(
            SetNormalizer(e, True) if isinstance(e, SetEntry) else RunningMoments(e.shape, True)
            for e in entries
            if not e.categorical
        )
        self.steps_per_pass = micro_batch_size(entries)
        #: A row has every team's entries, and fills only its own.
        self.teams = [team.name for team in spaces.teams] if len(spaces.teams) > 1 else []
        self.target = self._network(entries, layers=2).requires_grad_(False)
        self.predictor = self._network(entries, layers=3)

    def forward(self, batch: TensorDict, gamma: float) -> TensorDict:
        steps = batch.select("next_observation").reshape(-1)
        observed = unpack(batch["next_observation"], "observation")
        for name, moments in zip(self.boxes, self.moments, strict=True):
            team = self.teams.index(name.partition("/")[0]) if self.teams else 0
            moments.update(by_team(observed[name], batch)[team])
        novelty = in_micro_batches(self.novelty, steps, self.steps_per_pass).reshape(
            batch.batch_size
        )
        # The raw error falls a hundredfold in a few updates, faster than a critic can follow.
        batch[STREAM, "reward"] = standardized(novelty, batch, floor=1e-12)
        return batch

    def loss(self, minibatch: TensorDict) -> dict[str, Tensor]:
        return {"loss": self.novelty(minibatch)}

    def novelty(self, steps: TensorDict) -> Tensor:
        observed = unpack(steps["next_observation"], "observation")
        # Each pixel too: the target cannot adapt to what it is given, and needs it spread out.
        for name, moments in zip(self.boxes, self.moments, strict=True):
            if isinstance(moments, SetNormalizer):
                observed[name] = moments(observed[name])
                continue
            observed[name] = ((observed[name] - moments.mean) / moments.std).clamp(-LIMIT, LIMIT)
        error = self.predictor(observed, None)[0] - self.target(observed, None)[0]
        return error.float().square().mean(-1)

    def _network(self, entries: Sequence[Entry], layers: int) -> Tower:
        def make_body(inputs: int) -> nn.Module:
            body = nn.Sequential(nn.Linear(inputs, self.features))
            for _ in range(layers - 1):
                body.extend([nn.ReLU(), nn.Linear(self.features, self.features)])
            return body

        encoders = [
            (e, default_set_encoder(e) if isinstance(e, SetEntry) else default_encoder(e))
            for e in entries
        ]
        network = Tower(encoders, make_body)
        for layer in network.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                nn.init.orthogonal_(layer.weight, 2**0.5)
        return network
