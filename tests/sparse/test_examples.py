import numpy as np
import pytest

from examples import heat_steps, symmetrise_graph


def test_the_graph_is_normalised_as_the_dense_formula_says(capsys):
    edges, weights = symmetrise_graph.normalised_adjacency(np.array([[2, 0, 2, 1], [0, 1, 0, 1]]), 4)
    adjacency = np.array([[1, 1, 1, 0], [1, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 1]])
    degrees = adjacency.sum(1)
    np.testing.assert_array_equal(edges, adjacency.nonzero())
    np.testing.assert_allclose(weights, (adjacency / np.sqrt(np.outer(degrees, degrees)))[tuple(edges)], rtol=1e-6)
    symmetrise_graph.main()
    assert capsys.readouterr().out.endswith("symmetric: True\n")


def test_the_plate_cools_as_the_exact_solution_does(capsys):
    heat_steps.main()
    assert capsys.readouterr().out == "peak after 30 steps: 0.72\npeak of the exact solution: 0.72\n"


def test_a_gcn_with_learnable_edges_has_the_gradients_of_the_dense_formulation():
    torch = pytest.importorskip("torch")
    from examples import learn_edge_weights as gcn

    torch.manual_seed(0)
    edges = torch.randint(30, (2, 150))  # with repeats and loops
    network = gcn.Network(edges, 30, (5, 4, 3)).double()
    torch.nn.init.normal_(network.log_weights)
    torch.testing.assert_close(network.adjacency().to_dense(), gcn.dense_adjacency(network, edges))
    assert gcn.gradient_error(network, edges, torch.randn(30, 5).double(), torch.randint(3, (30,))) < 1e-12


def test_the_membrane_is_assembled_as_scikit_fem_does_and_loses_energy_only_to_damping():
    skfem = pytest.importorskip("skfem")
    from examples import assemble_and_step as membrane

    basis = skfem.Basis(skfem.MeshTri().refined(2), skfem.ElementTriP1())
    inside = basis.complement_dofs(basis.get_dofs())
    mass, damping, stiffness = matrices = [membrane.assemble(basis, form) for form in membrane.FORMS.values()]
    for matrix, form in zip(matrices, membrane.FORMS.values(), strict=True):
        expected = skfem.BilinearForm(form).assemble(basis)[inside][:, inside]
        np.testing.assert_allclose(matrix.toarray(), expected.toarray(), atol=1e-15)
    height, steps = np.ones(len(inside)), np.array([0.1, 0.2, 0.3])
    free, damped = (membrane.vibrate(mass, scale * damping, stiffness, height, steps) for scale in (0, 1))
    before = membrane.energy(mass, stiffness, height, 0 * height)
    assert membrane.energy(mass, stiffness, *free) == pytest.approx(before, rel=1e-8)
    assert membrane.energy(mass, stiffness, *damped) < 0.9 * before
