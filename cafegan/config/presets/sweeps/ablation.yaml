# CAFE-GAN's table 3: DF-GAN with each subset of the F-module, the G-module and the multi-scale D.
recipe: [dfgan, ablation-f, ablation-g, ablation-d, ablation-fg, ablation-fd, ablation-gd, cafegan]
metrics: [fid-galip, clipsim]
