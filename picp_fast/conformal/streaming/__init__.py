"""Exact quantiles of more scores than memory holds, on any number of processes."""
