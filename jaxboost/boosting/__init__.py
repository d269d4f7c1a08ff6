"""Boosting: what joins losses to trees."""
