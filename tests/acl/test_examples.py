import importlib
import os
import subprocess
import sys

import pytest

from acl_cupy import acl
from tests.processes import ROOT

OUTPUTS = {
    "csrgeam2": "bufferSize = 16 bytes nnzC = 5 Result C (CSR): rowPtr: 0 2 4 5 colInd: 0 2 0 1 0"
    " val: 1.0 7.0 6.0 4.0 3.0",
    "csr2csc": "cscVal: 1.0 4.0 3.0 2.0 5.0 6.0 cscColPtr: 0 2 3 5 6 cscRowInd: 0 2 1 0 2 2",
    "dot": "Sdot = 70 Sdot with x reversed = 60 Cdotu = -18+68j Cdotc = 70-8j",
    "kl_div": "result[0] is: -6.906180",
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_example(session, capsys, name):
    importlib.import_module(f"examples.{name}").main()
    assert capsys.readouterr().out.split() == OUTPUTS[name].split()


def test_an_example_runs_as_a_script(tmp_path):
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    command, environment = [sys.executable, ROOT / "examples" / "dot.py"], os.environ | {"PYTHONPATH": path}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr, done.returncode) == (OUTPUTS["dot"].split(), "", 0)


def test_the_program_in_the_reference(session):
    page, names = (ROOT / "docs" / "c-api.md").read_text(encoding="utf-8"), {}
    exec(page.split("```python")[1].split("```")[0], names)
    assert names["result"][0] == 14
    assert [name for name in acl.__all__ if name.startswith("acl") and name not in page] == []
