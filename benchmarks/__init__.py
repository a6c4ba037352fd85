"""Speed and memory, as ratios taken side by side.

`python -m benchmarks.peers` compares Tensorwell with its peers, and `python -m benchmarks
[name ...]` measures the rest.
"""
