"""Speed and peak memory as ratios within one run. Every figure comes from fresh processes, interleaved.

python -m benchmarks.speed [--rounds N] [GROUP...]
"""
