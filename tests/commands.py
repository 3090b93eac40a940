"""For tests of the command line."""

import json

import pytest


def result(run, command):
    """What a command that must succeed prints as strict JSON."""
    code, out, err = run(f"{command} --json")
    assert code == 0, err
    return json.loads(out, parse_constant=pytest.fail)
