# On top of `tiny`, when no data is given: shapes are learnt far sooner than photos.
steps: 750
sample_every: 150
eval_every: 0
eval_samples: 216
loss:
  penalty_weight: 10
optim:
  lr_g: 6e-4
  lr_d: 2e-3
  beta1: 0.5
