# CAFE-GAN's table 3: DF-GAN with the G-module and the multi-scale D.
parts: [dfgan-stem]
