"""Folds a graph of any size into a few dozen boxes.

`selection` says what is to be drawn and `marks` where the findings lie. `tree` nests it in groups, `opening` chooses
how far to unfold, and `scene` gives the boxes and the links between them.
"""
