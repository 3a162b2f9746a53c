# Lay this over the atari config: ALE's own vector environment does the preprocessing, in C++.
# A lost life does not end the episode here, since ALE would then restart the whole game.
data:
  backend: vector
  env_kwargs:
    frameskip: 4
    repeat_action_probability: 0.0
    reward_clipping: false  # ClipRewards clips for training, and the logged score stays raw
    autoreset_mode: SameStep
  wrappers: []
