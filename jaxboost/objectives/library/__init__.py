"""Built-in losses. They use nothing that a user cannot.

In the formulas, f is a row's margin and y its label. Checkpoints are keyed on a loss's jaxpr, so
even reordering the operations of one here stops fits with it from being resumed.
"""
