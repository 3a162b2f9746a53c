# The GAE paper's comparison (arXiv 1506.02438): how far to trust the critic. The budget is short,
# so that the final return tells how fast a setting learns.
base: pendulum
envs: [CartPole-v1, Pendulum-v1]
seeds: [0, 1, 2]
variants:
  gae:
    data: &budget {total_steps: 40_960}
    grid: {model.estimator.gae_lambda: [0.9, 0, 0.5, 1]}
  n-step:
    data: *budget
    model: {estimator: NStep}
    grid: {model.estimator.n: [4, 16, 64]}
