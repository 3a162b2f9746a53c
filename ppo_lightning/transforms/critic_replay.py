import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.agents import Agent
from ppo_lightning.batch import valid_rows, without_reused
from ppo_lightning.errors import SettingError, require_range
from ppo_lightning.runtime.capacity import require_memory
from ppo_lightning.spaces import Spaces
from ppo_lightning.transforms.base import Transform

#: Where ``local_state`` counts the steps that have been written.
WRITTEN = "%written"


class CriticReplay(Transform):
    """Also fits the critic to steps of earlier rollouts, so that it does not overfit the latest.

    ``loss = weight * (value - reward - gamma * next_value)**2``, for as many drawn steps as the
    minibatch has. The next value is the present critic's, and passes no gradient.

    Args:
        rollouts: How many to draw from, the newest included; up to 1000.
        weight: Beside the other losses. Usually that of the value loss.
    """

    agent: Agent
    weight: Tensor
    needs_next_observations = True

    def __init__(self, rollouts: int = 30, weight: float = 0.5) -> None:
        super().__init__()
        require_range("rollouts", rollouts, 1, 1000)
        self.rollouts = rollouts
        self.register_coefficient("weight", weight)

    def build(self, spaces: Spaces) -> None:
        if spaces.sets or spaces.ragged_masks:
            raise SettingError(
                "CriticReplay keeps steps of one size, and sets and graphs vary; leave it out"
            )

    def forward(self, batch: TensorDict, gamma: float) -> TensorDict:
        if self.agent.sequence_length != 1:
            raise SettingError(
                "CriticReplay draws single steps, and an agent with memory or a language model "
                "needs those before them; leave it out"
            )
        if "old_value" not in batch.keys():
            raise SettingError("CriticReplay needs a critic; give the model a value_loss")
        self.gamma = gamma
        return batch

    def before_update(self, batch: TensorDict) -> None:
        """Only now are the rewards final, wherever it stands among the transforms."""
        batch = without_reused(batch)
        new = {str(key): valid_rows(each, batch) for key, each in batch.items(True, True)}
        capacity = self.rollouts * batch.numel()
        self._make_room(new, capacity)
        written, count = self.local_state[WRITTEN], len(new["reward"])
        places = (written + torch.arange(count, device=written.device)) % capacity
        for key, values in new.items():
            self.local_state[key][places] = values
        written += count

    def loss(self, minibatch: TensorDict) -> dict[str, Tensor]:
        steps = self._draw(minibatch)
        with torch.no_grad():
            following = steps.copy().set("observation", steps["next_observation"])
            future = torch.where(steps["terminated"], 0, self.agent.score(following)["value"])
            steps["value_target"] = steps["reward"] + self.gamma * future
        scored = self.agent.score(steps)
        squared = (scored["value"] - steps["value_target"]).square()
        return {"loss": self.weight * scored.get("value_error", squared)}

    def _draw(self, like: TensorDict) -> TensorDict:
        kept = self.local_state
        held = kept[WRITTEN].clamp(1, len(kept["reward"]))
        places = torch.randint(2**31, like.batch_size, device=held.device) % held
        keys = [key for key in like.keys(True, True) if str(key) in kept]
        return TensorDict({key: kept[str(key)].index_select(0, places) for key in keys}, like.shape)

    def _make_room(self, new: dict[str, Tensor], capacity: int) -> None:
        """It starts empty, and again if a resume has changed the sizes or the types."""
        wanted = {key: ((capacity, *each.shape[1:]), each.dtype) for key, each in new.items()}
        found = {key: (each.shape, each.dtype) for key, each in self.local_state.items()}
        if found == wanted | {WRITTEN: ((), torch.long)}:
            return
        step = sum(each.shape[1:].numel() * each.element_size() for each in new.values())
        require_memory(capacity * step, f"CriticReplay of {self.rollouts} rollouts", "keep fewer")
        self.local_state = {key: new[key].new_zeros(shape) for key, (shape, _) in wanted.items()}
        self.local_state[WRITTEN] = new["reward"].new_zeros((), dtype=torch.long)
