import numpy as np

from examples import heat_steps, symmetrise_graph


def test_the_graph_is_normalised_as_the_dense_formula_says(capsys):
    graph = symmetrise_graph.normalised_adjacency(np.array([2, 0, 2, 1]), np.array([0, 1, 0, 1]), 4)
    adjacency = np.array([[1, 1, 1, 0], [1, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 1]])
    degrees = adjacency.sum(1)
    np.testing.assert_allclose(graph.toarray(), adjacency / np.sqrt(np.outer(degrees, degrees)), rtol=1e-6)
    symmetrise_graph.main()
    assert capsys.readouterr().out.endswith("symmetric: True\n")


def test_the_plate_cools_as_the_exact_solution_does(capsys):
    heat_steps.main()
    assert capsys.readouterr().out == "peak after 30 steps: 0.72\npeak of the exact solution: 0.72\n"
