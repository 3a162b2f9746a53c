"""Playing a random policy through a data module's own collector, with an eye on the clock."""

import time
from collections.abc import Iterable, Iterator

from tensordict import TensorDict

from ppo_lightning.checking.random_policy import RandomPolicy
from ppo_lightning.rollouts.base import Rollouts

#: How long a rollout should take. The clock is read between rollouts.
ROLLOUT_SECONDS = 0.2


class Player:
    def __init__(self, data: Rollouts) -> None:
        self.spaces, self.longest = data.spaces, data.rollout_steps
        self.policy = RandomPolicy(self.spaces)
        self.collector = data.make_collector(self.policy)
        #: What the latest play has spent in the collector.
        self.seconds = 0.0

    def play(
        self, seed: int, action_seed: int, lengths: Iterable[int] | None = None
    ) -> Iterator[TensorDict]:
        """Rollouts from a new reset: of these lengths, or else as long as the rate allows."""
        self.policy.seed(action_seed)
        self.collector.set_seed(seed)
        self.seconds, rollouts = 0.0, iter(self.collector)
        for length in self._paced() if lengths is None else lengths:
            self.collector.steps = length
            started = time.perf_counter()
            batch = next(rollouts)
            self.seconds += time.perf_counter() - started
            yield batch

    def _paced(self) -> Iterator[int]:
        length, taken = 2, 0
        while True:
            yield length
            taken += length
            affordable = int(ROLLOUT_SECONDS * taken / self.seconds)
            length = max(2, min(4 * length, affordable, self.longest))

    def close(self) -> None:
        self.collector.shutdown()
