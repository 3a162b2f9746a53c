# ppo-lightning fit --config cartpole --config categorical_critic.yaml
model:
  agent:
    value_head:
      class_path: categorical_critic.CategoricalValue
      init_args: {low: 0, high: 50}    # a reward of 1 a step, at gamma 0.98
