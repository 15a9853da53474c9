# What it was tuned with. These win over the size's settings and the demo's.
loss:
  penalty_weight: 0
optim:
  lr_g: 1e-3
  lr_d: 1e-3
  beta1: 0
