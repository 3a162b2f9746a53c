# Teaches only the format of the calculator task: to call a tool, and repeat its result.
# Lay it over that task: --config calculator --config calculator_format
data:
  num_envs: 8
  total_steps: 1  # one rollout, which changes next to nothing
model:
  learning_rate: 1e-9
  minibatch_size: 240
  extra_objectives: null
  transforms:
    - class_path: Cloning
      init_args: {source: prompts/calculator_format.jsonl, weight: 0, pretrain_steps: 14, pretrain_rate: 1.5e-3}
