# A start from ten episodes. Record them first, from a run of mujoco_basic:
# ppo-lightning evaluate RUN --episodes 10 --record demonstrations.npz
base: mujoco_basic
envs: [HalfCheetah-v5]
seeds: [0, 1, 2]
variants:
  cloned:
    data: {total_steps: 400_000}
    model:
      transforms+:
        - class_path: Cloning
          init_args: {source: demonstrations.npz, pretrain_steps: 2000, weight: 0.1}
      schedules:
        learning_rate: Linear
        cloning/weight: {class_path: Linear, init_args: {until: 0.5}}
      critic_warmup_steps: 10_000
  plain:
    data: {total_steps: 400_000}
