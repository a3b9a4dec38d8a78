batch: pow2 1..256
