"""Device code, in what stock Triton and triton-ascend 3.2 both accept.

It imports nothing else of perfkit, so the compile check loads it without torch. Each kernel runs one
program for each core, which loops over its share of the work.
"""
