"""A pytest plugin that points SciPy's own sums and conversions at this library.

Long doubles, which a GPU lacks, are left to SciPy, so that a test which loops over types goes on to the others.
"""

import numpy as np
import pytest
import scipy.sparse as sp

import acl_cupy

ROUTES = {
    ("csr", "tocsc"): lambda a, copy=False: acl_cupy.csr2csc(a),
    ("csc", "tocsr"): lambda a, copy=False: acl_cupy.transpose(a.T),
    ("coo", "tocsr"): lambda a, copy=False: acl_cupy.tocsr(a),
    ("coo", "tocsc"): lambda a, copy=False: acl_cupy.tocsc(a),
}
for layout in ("csr", "csc", "coo", "bsr", "dia"):
    ROUTES[layout, "_add_sparse"] = lambda a, b: in_format_of(a, acl_cupy.add(a, b))
    ROUTES[layout, "_sub_sparse"] = lambda a, b: in_format_of(
        a, acl_cupy.add(a, b, factors=(1, -1), dtype=np.result_type(a.dtype, b.dtype))
    )


def in_format_of(a, total):
    return total.tobsr(a.blocksize) if a.format == "bsr" else total.asformat(a.format)


@pytest.fixture(autouse=True)
def routed(monkeypatch, record_property):
    served = set()

    def route(ours, original):
        def method(*operands, **options):
            if operands[0].ndim != 2:
                return original(*operands, **options)
            is_long = any(each.dtype in (np.longdouble, np.clongdouble) for each in operands if sp.issparse(each))
            served.add("long double" if is_long else "acl_cupy")
            return (original if is_long else ours)(*operands, **options)

        return method

    for (layout, name), ours in ROUTES.items():
        kind = getattr(sp, f"{layout}_array").__mro__[1]  # the base that the matrix class shares
        monkeypatch.setattr(kind, name, route(ours, getattr(kind, name)))
    yield
    for each in served:
        record_property("served", each)
