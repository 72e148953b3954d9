"""SciPy's own tests of addition and conversion, as installed, with those operations done by this library."""

import collections
import importlib.util
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.processes import ROOT

CHOSEN = "add or sub or conver or tocs or transpose or constructor or sum_duplicates or canonical_format"


@pytest.mark.slow
@pytest.mark.portable
def test_scipys_tests_pass(tmp_path):
    if not importlib.util.find_spec("scipy.sparse.tests"):
        pytest.skip("needs the tests that SciPy installs")
    report, settings = tmp_path / "report.xml", tmp_path / "pytest.ini"
    settings.write_text("[pytest]\njunit_family = legacy\n")
    options = "-c", settings, "-p", "tests.sparse.scipy_on_acl_cupy", "-k", CHOSEN, f"--junit-xml={report}"
    command = [sys.executable, "-m", "pytest", "--pyargs", "scipy.sparse.tests.test_base", *options]
    subprocess.run(command, cwd=ROOT, capture_output=True)
    counts, failed = collections.Counter(), set()
    for case in ElementTree.parse(report).iter("testcase"):
        outcome = next((each.tag for each in case if each.tag in ("failure", "error", "skipped")), "passed")
        counts.update([outcome, *(each.get("value") for each in case.iter("property"))])
        if outcome in ("failure", "error"):
            failed.add(case.get("name"))
    print(dict(counts))
    assert counts["acl_cupy"] >= 150
    assert not failed
