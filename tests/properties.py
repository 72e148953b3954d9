"""Seeded property tests. An offline GPU machine may lack Hypothesis, and still runs the other tests of each file."""

import importlib.util

import pytest


def for_all(strategies, examples=100):
    """As `hypothesis.given`. `strategies` takes the module `hypothesis.strategies`, and returns one per argument."""
    if not importlib.util.find_spec("hypothesis"):
        return lambda test: lambda *_, **__: pytest.skip("needs Hypothesis")
    import hypothesis

    seeded = hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    return lambda test: seeded(hypothesis.given(*strategies(hypothesis.strategies))(test))
