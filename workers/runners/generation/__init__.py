"""Token-by-token generation: sequences join and leave a fixed cache between steps.

An export's decoder is rewritten once into a step graph, in which each row has its own position.
"""
