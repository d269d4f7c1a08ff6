"""From a user's table to a validated, binned `Dataset`.

The path of a table, in the order in which to read the files:

1. `tables` and `columns` read it into one matrix of numbers and a `schema.Schema`. `conform` puts
   a later table into the terms of the training table.
2. `quantiles` chooses the boundaries between bins, `cuts.Cuts`, with `shares` and `midpoints`.
   `sketch` does so for a table that arrives in `batches`, or is spread over `processes`.
3. `binning` finds each value's bin, and lays them out as `bins.Bins`. `bundling` does the same for
   a sparse matrix, and `on_device` for a JAX array. Exact search takes `presorted` values instead.
"""
