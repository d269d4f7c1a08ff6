"""Scores of predictions, other than the loss."""
