"""``check``: the experiments in their order, and the time that each gets."""

import time
from collections.abc import Sequence
from contextlib import closing
from statistics import fmean, pstdev
from typing import Any

from ppo_lightning.checking import advice
from ppo_lightning.checking.alarm import TimeIsUp, alarm
from ppo_lightning.checking.bounds import outside_box, refusal
from ppo_lightning.checking.dependence import action_ignored, observation_unrelated
from ppo_lightning.checking.diagnosis import FEWEST_STEPS, Diagnosis, Finding
from ppo_lightning.checking.episodes import Episodes, endless, no_signal
from ppo_lightning.checking.interface import interface
from ppo_lightning.checking.late_reward import reward_late
from ppo_lightning.checking.naming import Data, data_for
from ppo_lightning.checking.player import Player
from ppo_lightning.checking.replays import Replays, replay, unseeded
from ppo_lightning.checking.transitions import Recorder
from ppo_lightning.errors import SimulatorError, require_positive, require_range
from ppo_lightning.runtime import randomness

#: Shares of ``seconds``: for the interface, for each of three short plays, and until a call that
#: has not returned is interrupted.
INTERFACE, REPLAY, INTERRUPT = 0.25, 0.1, 1.5
#: Multiples of ``steps``: in each row of a replay, without an ending before episodes are called
#: endless, and in all while waiting for returns to differ.
REPLAYED, ENDLESS, PATIENCE = 0.1, 0.25, 20
ENOUGH_EPISODES = 10


def check(
    env: Any,
    *,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[str | dict[str, Any]] = (),
    backend: str | None = None,
    num_envs: int | None = None,
    drop: Sequence[str] = (),
    use_masks: bool = True,
    teams: dict[str, list[str] | str] | None = None,
    seed: int = 0,
    steps: int = 20_000,
    seconds: float = 25.0,
) -> Diagnosis:
    """Play a random policy, and find what would keep an agent from learning.

    Args:
        env: Any ``env_id`` of ``GymRollouts`` or ``PettingZooRollouts``, or a Gymnasium
            environment that is made already, which is left open.
        env_kwargs: Arguments for the environment.
        wrappers: Wrappers, innermost first, as for training.
        backend: As for training. By default, the one that the kind of environment needs.
        num_envs: Copies to play. By default few, so that each plays long episodes.
        drop: Observation entries to leave out.
        use_masks: Obey the environment's action masks, if it has any.
        teams: In a game, each team's agents. Those whose spaces differ need teams of their own.
        seed: Seeds the environment and the actions.
        steps: How many steps the statistics get. While no return differs from another, it plays
            up to 20 times as many.
        seconds: When to stop playing. A call that has not returned by 1.5 times this is
            interrupted.
    """
    require_range("seed", seed, 0, 2**30)
    require_range("steps", steps, FEWEST_STEPS)
    require_positive("seconds", seconds)
    listed = {"env_kwargs": env_kwargs, "wrappers": wrappers, "drop": drop, "teams": teams}
    given: dict[str, Any] = {name: value for name, value in listed.items() if value}
    chosen = {"backend": backend, "num_envs": num_envs, "use_masks": None if use_masks else False}
    given |= {name: value for name, value in chosen.items() if value is not None}
    experiments = Experiments(given, seed, steps, seconds)
    with randomness.undisturbed():
        randomness.seed_globals(seed)
        return experiments.run(env)


class Experiments:
    def __init__(self, given: dict[str, Any], seed: int, steps: int, seconds: float) -> None:
        self.given, self.seed, self.steps, self.seconds = given, seed, steps, seconds
        started = time.monotonic()
        self.stop_at, self.interrupt_at = started + seconds, started + INTERRUPT * seconds
        self.diagnosis = Diagnosis()

    def run(self, env: Any) -> Diagnosis:
        data, complaint = None, None
        try:
            with alarm(self.interrupt_at):
                data = data_for(env, self.given)
                data.spaces.require_fixed_sizes("check", "try a short run of fit instead")
            complaint = self._check_interface(data)
            self._experiment(data)
        except SimulatorError as error:
            self.diagnosis.add(refusal(error))
        except TimeIsUp as place:
            message = (
                f"After {INTERRUPT * self.seconds:g} seconds the simulator was still in {place}. "
                "Look there for a loop or a wait that never ends. If it is only slow, raise "
                "--seconds."
            )
            self.diagnosis.add(Finding("timed_out", message))
        finally:
            if data is not None:
                data.teardown("check")
        self.diagnosis.add(complaint)  # last, since an experiment has more to say of the same fault
        return self.diagnosis

    def _check_interface(self, data: Data) -> Finding | str | None:
        try:
            with alarm(min(time.monotonic() + INTERFACE * self.seconds, self.interrupt_at)):
                return interface(data)
        except TimeIsUp:
            return "The checker of the interface ran out of time."

    def _experiment(self, data: Data) -> None:
        with alarm(self.interrupt_at), closing(Player(data)) as player:
            replays = replay(player, self.seed, int(REPLAYED * self.steps), REPLAY * self.seconds)
            self.diagnosis.add(unseeded(replays))
            episodes, recorders = self._play(player)
        self._measure(data, episodes, player.seconds)
        self._judge(episodes, recorders, replays)

    def _play(self, player: Player) -> tuple[Episodes, list[Recorder]]:
        spaces = player.spaces
        episodes = Episodes(spaces)
        recorders = [Recorder(spaces, number) for number in range(len(spaces.teams) or 1)]
        for batch in player.play(self.seed, self.seed):
            episodes.add(batch)
            for recorder in recorders:
                self.diagnosis.add(outside_box(recorder.observed, recorder.own_rows(batch)))
                if recorder.count < self.steps:
                    recorder.add(batch)
            is_recorded = all(recorder.count >= self.steps for recorder in recorders)
            if time.monotonic() > self.stop_at or (is_recorded and self._has_enough(episodes)):
                break
        return episodes, recorders

    def _has_enough(self, episodes: Episodes) -> bool:
        if episodes.differ and episodes.count >= ENOUGH_EPISODES:
            return True
        return episodes.steps >= PATIENCE * self.steps and episodes.row_steps >= self.steps

    def _measure(self, data: Data, episodes: Episodes, seconds: float) -> None:
        result, rate = self.diagnosis, episodes.steps / seconds
        result.steps, result.episodes = episodes.steps, len(episodes.scores)
        result.steps_per_second = rate
        if episodes.scores:
            result.mean_return, result.std_return = fmean(episodes.scores), pstdev(episodes.scores)
            result.mean_length = fmean(episodes.lengths)
        result.fit_command = advice.fit_command(data, self.given, advice.discount(episodes), rate)

    def _judge(self, episodes: Episodes, recorders: list[Recorder], replays: Replays) -> None:
        self.diagnosis.add(endless(episodes, int(ENDLESS * self.steps)))
        self.diagnosis.add(no_signal(episodes))
        for recorder in recorders:
            steps, masked = recorder.transitions(), recorder.spaces.mask_source is not None
            for result in (
                action_ignored(steps, replays, masked),
                None if replays.reward_is_prompt else reward_late(steps),
                observation_unrelated(steps),
            ):
                if isinstance(result, Finding) and recorder.team is not None:
                    result = Finding(result.code, f"Team '{recorder.team}': {result.message}")
                self.diagnosis.add(result)
        if min(recorder.count for recorder in recorders) < FEWEST_STEPS:
            self.diagnosis.add(f"Time ran out after {self.seconds:g} seconds; raise --seconds.")
