"""Proves that a request gets the same answer in a batch as alone, for every size.

One pass over the graph compares two runs: a request alone, and the same request among other rows
and lengthened with zeros. What holds of every `Value` is that the batch's tensor, cut back to the
request's own rows and positions, is the tensor of the lone run. A rule either keeps that true or
raises `Unproved`, and an operator with no rule in `table.py` proves nothing. Nothing is run.
"""
