# Run by commit f52f36c, with its shipped mujoco config. Checkpoints and logs are left out.
base: mujoco
envs: [Pendulum-v1]
seeds: [0]
variants:
  small:
    data: {num_envs: 2, rollout_steps: 200, total_steps: 400}
    model: {update_epochs: 1, compile: false}
