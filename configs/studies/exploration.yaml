# One config, with RND and without.
base: exploration
envs: [FrozenLake-v1]
seeds: [0, 1, 2]
variants:
  rnd: {}
  plain:
    model: {transforms: [], schedules: null}
