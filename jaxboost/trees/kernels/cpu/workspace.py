"""Where the kernels that grow a tree find their buffers in the call frame."""

# Arguments. 0 is the pairs of channels. REQUEST is the row sample at the root, and later the plan.
BY_ROW, BY_FEATURE, FEATURES, REQUEST = range(1, 5)

# Results, which each call updates in place. 0 is the scales.
ROWS = 1  # row numbers, grouped by node and ascending within each
SPARE_ROWS = 2
SPANS = 3  # for each node, where its rows start and end
COUNTERS = 4  # a histogram per thread, all zero between calls
PREFIXES = 5  # per slot and channel, the running sum of the histogram over each feature's bins
SIDES = 6
