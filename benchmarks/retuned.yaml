# The mujoco config with other settings, which were tuned on seeds from 100 up.
base: mujoco
envs: [HalfCheetah-v5, Hopper-v5, Walker2d-v5, Ant-v5, Humanoid-v5]
seeds: [7, 8, 9]
variants:
  retuned:
    model:
      agent:
        init_args: {critic_activation: relu, observations: 11}
      estimator: {gamma: 0.995, gae_lambda: 0.86}
      policy_loss: {epsilon: 0.3}
      entropy: {weight: 0.004}
      learning_rate: 4e-4
      schedules:
        learning_rate: Linear
        entropy/weight: {class_path: Linear, init_args: {until: 0.7}}
