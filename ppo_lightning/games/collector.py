"""What the collectors of games share: matchmaking, and an account of what has ended."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ppo_lightning.acting import Acting
from ppo_lightning.games import migrations
from ppo_lightning.games.league import League
from ppo_lightning.games.matchmaking import Matchmaking
from ppo_lightning.games.scores import Episode, Outcome
from ppo_lightning.rollouts.collector import ArrayCollector
from ppo_lightning.rollouts.environments import Backend, CannotSnapshot, PartlyRestored
from ppo_lightning.spaces.teams import seats


class MultiAgentCollector(ArrayCollector):
    """Each game fills ``size`` consecutive rows. An opponent's steps are not ``valid``."""

    #: ``[B, T]``: for a step that ends an episode, the move of the latest rollout on which it did.
    ended_at: Tensor

    def __init__(
        self,
        envs: Backend,
        agent: Acting,
        steps: int,
        league: League | None,
        greedy: bool = False,
        signals: Sequence[str] = (),
    ) -> None:
        super().__init__(envs, agent, steps, greedy, signals)
        self.size = len(seats(envs.spaces))
        self.games = self.num_envs // self.size
        self.matchmaking = Matchmaking(league, self.games, self.size, self.generator, greedy)
        #: The games that ended in the latest rollout.
        self.outcomes: list[Outcome] = []
        #: The learner's episodes that ended in it before their first move, so are in no batch.
        self.unplayed: list[Episode] = []

    def restart(self, seed: int) -> None:
        super().restart(seed)
        self.matchmaking.restart(seed)
        self.matchmaking.deal_to(range(self.games))

    def state_dict(self) -> OrderedDict[str, Any]:
        return super().state_dict() | {"matchmaking": self.matchmaking.state_dict()}

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> None:
        state = migrations.upgraded(state_dict)
        if "matchmaking" in state and not self.matchmaking.fits(state["matchmaking"]):
            raise CannotSnapshot("their games were against other opponents")
        try:
            super().load_state_dict(state)
        except PartlyRestored:
            self.continue_games(state)
            raise
        self.continue_games(state)

    def continue_games(self, state: OrderedDict[str, Any]) -> None:
        """Load what holds only if the simulators go on from where they were."""
        self.matchmaking.load_state_dict(state["matchmaking"], self.state.device)
