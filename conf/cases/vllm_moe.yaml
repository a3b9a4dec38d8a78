# The batch sizes of the engine's tuner, and on to the chunks in which a server prefills.
M: [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096, 8192, 16384]
