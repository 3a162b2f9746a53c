# What each part of DampedActorCritic is worth, on the two tasks that are large enough to be damped.
base: mujoco_basic
envs: [Ant-v5, Humanoid-v5]
seeds: [4, 5, 6]
variants:
  both: {}
  observations only:
    model: {agent: {init_args: {actions: 1000}}}
  actions only:
    model: {agent: {init_args: {observations: 1000}}}
  neither:
    model: {agent: {init_args: {actions: 1000, observations: 1000}}}
  no least noise:
    model: {agent: {init_args: {least_noise: 0}}}
