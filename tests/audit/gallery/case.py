"""Marks a loader of the gallery with the findings that it must get, and no others."""

import os

import numpy as np

N, G = 48, 8
DUPLICATE, MISSING, UNEVEN = "duplicate-samples", "missing-samples", "uneven-steps"
RANDOMNESS, SAME_ORDER = "repeated-randomness", "same-order-each-epoch"
IRREPRODUCIBLE, TOPOLOGY = "not-reproducible", "depends-on-topology"
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
B = G // RANKS


def finds(*codes, key=None, says=""):
    """Read by the tests from the source, so that they need not import any framework."""
    return lambda function: function


def draw(*seed):
    return np.random.default_rng([int(each) for each in seed]).random()
