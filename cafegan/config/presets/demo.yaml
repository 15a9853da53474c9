# On top of `tiny`, when no data is given: shapes are learnt far sooner than photos.
steps: 600
sample_every: 100
eval_every: 0
eval_samples: 216
optim:
  lr_g: 1e-3
