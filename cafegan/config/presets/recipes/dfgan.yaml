# DF-GAN (Tao et al., CVPR 2022), and the baseline of CAFE-GAN's table 3.
parts: [dfgan-stem, dfgan-up-blocks, dfgan-discriminator]
