# CAFE-GAN's table 3: DF-GAN with the F-module and the multi-scale D.
parts: [dfgan-up-blocks]
