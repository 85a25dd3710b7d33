"""One small class for each way of running. `base.py` has what they decide.

`watch` needs none of this, since it looks at no graph. It is in `monitoring/`.
"""
