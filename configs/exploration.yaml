# RND on a sparse task: the only reward is in the far corner of a lake with holes. The map is
# Gymnasium's generate_random_map(16, p=0.85, seed=0).
data:
  env_id: FrozenLake-v1
  env_kwargs:
    is_slippery: false
    desc:
      - SFFFFHFFFHFFHFFF
      - HFFFFFFFFFHHFFFF
      - FFFFFHHFFFFFFHFF
      - FFFFHFFFFFFFFFFF
      - FFFHFFFHFHFFFHHF
      - FFFFFFFHFFHHFHHH
      - FHHFFFFHFFFHFFFF
      - FFFFHFFFFFHFFFHF
      - FFFFFFFFFFHFFFFF
      - FHFFFFFFFFFFHFHF
      - FFFHFFFHHFFHFFHF
      - FHHFHFFFFFFHFFFF
      - FFHFFFHFFFFFFFHF
      - FFFFFFFFHFHFHFFF
      - HFFFFFFFFFFFFFFH
      - FHFFFFFHFFFFHFFG
  num_envs: 16
  rollout_steps: 64
  total_steps: 150_000
model:
  agent:
    value_head: ValueHead
  transforms:
    - {class_path: RND, init_args: {weight: 0.05, features: 64}}
  schedules:
    novelty/weight: Linear
  entropy:
    weight: 0.01
  learning_rate: 1e-3
  update_epochs: 4
  minibatch_size: 256
