"""Runs a script in a fresh Python, from the source tree."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run_python(script, check=True, **variables):
    environment = {**os.environ, **variables}
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr
    return done
