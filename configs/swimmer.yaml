# Lay this over mujoco. Swimmer's best stroke pays off only after hundreds of steps, which a discount
# near 0.99 does not see (arXiv 2208.07587).
data:
  env_id: Swimmer-v5
model:
  estimator:
    gamma: 0.9999
    gae_lambda: 0.98
