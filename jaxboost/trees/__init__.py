"""Growing trees from sums over rows, and predicting with them. Nothing here knows of losses."""
