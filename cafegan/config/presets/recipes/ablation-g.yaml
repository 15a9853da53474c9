# CAFE-GAN's table 3: DF-GAN with the G-module.
parts: [dfgan-stem, dfgan-discriminator]
