# What it was tuned with. These win over the size's settings and the demo's.
batch_norm_group: 16
model:
  generator:
    channels: [96, 48, 24, 16]
    resolutions: [8, 16, 32, 64]
loss:
  penalty_weight: 0
optim:
  lr_g: 1.5e-3
  lr_d: 1e-3
  beta1: 0
