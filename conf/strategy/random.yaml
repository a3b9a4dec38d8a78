# 96 configs at random, unless budget.configs is set.
name: random
