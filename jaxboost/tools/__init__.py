"""Working with a loss outside `train`: checking it, and lending it to other libraries."""
