"""What a type checker sees of the sparse functions' results."""

import re
from pathlib import Path

import pytest

import acl_cupy

# SciPy ships no types, so these classes stand in for those of scipy-stubs.
PROGRAM = """
from acl_cupy._sparse.api import add, csr2csc, csrgeam2, tocsc, tocsr, transpose
from acl_cupy._sparse.plans import plan_add, plan_csr2csc, plan_csrgeam2

class sparray:
    def tocsr(self, copy: bool = False) -> "csr_array": raise NotImplementedError
    def tocsc(self, copy: bool = False) -> "csc_array": raise NotImplementedError
class csr_array(sparray): ...
class csc_array(sparray): ...
class coo_array(sparray): ...
class Tensor: ...

rows, triplets, t = csr_array(), coo_array(), Tensor()
"""
RESULTS = {
    "csr_array": ["add(rows)", "add(triplets, rows)", "csrgeam2(rows, rows)", "tocsr(triplets)", "transpose(rows)"],
    "csc_array": ["csr2csc(rows)", "tocsc(triplets)"],
    "Tensor": [
        *("add(t, t, factors=(1, 2))", "csrgeam2(t, t)", "csr2csc(t)", "transpose(t)", "tocsr(t)", "tocsc(t)"),
        *("plan_add(rows)(t)", "plan_csrgeam2(rows, rows)(t, t, out=t)", "plan_csr2csc(rows)(t)"),
    ],
}
# Every other module is left unread, which takes a second where all of NumPy takes many.
READ = (
    "_sparse/api.py",
    "_sparse/plans.py",
    *(f"_core/interop/{name}.py" for name in ("__init__", "context", "tracing")),
)


@pytest.mark.portable
def test_a_result_has_its_operands_kind(tmp_path):
    mypy = pytest.importorskip("mypy.api")
    program, package = tmp_path / "program.py", Path(acl_cupy.__file__).parent
    program.write_text(PROGRAM + "".join(f"reveal_type({call})\n" for calls in RESULTS.values() for call in calls))
    options = "--config-file=", "--follow-imports=skip", f"--cache-dir={tmp_path}"
    report, _, _ = mypy.run([*options, str(program), *(str(package / name) for name in READ)])
    found = re.findall(r'program\.py:\d+: \w+: (?:Revealed type is "program\.)?([^"\n]*)', report)
    assert found == [kind for kind, calls in RESULTS.items() for _ in calls], report
