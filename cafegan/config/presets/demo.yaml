# On top of `tiny`, when no data is given: shapes are learnt far sooner than photos.
steps: 800
sample_every: 100
eval_every: 0
eval_samples: 216
loss:
  penalty_weight: 30
optim:
  lr_g: 1e-3
