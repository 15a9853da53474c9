# How soon each recipe learns, at a size that a CPU can train. The baselines have their tuned rates.
size: tiny
steps: 900
eval_every: 300
eval_samples: 300
sample_every: 300
checkpoint_every: 300
rows:
  cafegan: {}
  cafegan-plus:
    recipe: cafegan-plus
    steps: 450
    eval_every: 150
  galip without EMA:
    recipe: galip
    ema.half_life: 0
metrics: [fid-galip, fd-dinov2, r-precision, clipsim, diversity]
