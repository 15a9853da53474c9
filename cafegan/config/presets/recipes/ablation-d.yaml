# CAFE-GAN's table 3: DF-GAN with the multi-scale D.
parts: [dfgan-stem, dfgan-up-blocks]
