"""From a source graph to the graph that serves: rewrites, precisions and the one trial."""
