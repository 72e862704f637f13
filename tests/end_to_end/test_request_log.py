import signal

import pytest


@pytest.mark.thorough
@pytest.mark.parametrize(("flags", "lines"), [("", 1), ("--no-request-log", 0)])
def test_each_request_gets_one_line_unless_that_is_turned_off(fleet, flags, lines):
    fleet.start(0, 1, gateway_flags=flags).complete([5], max_tokens=1)
    fleet["gateway"].signal(signal.SIGTERM)
    assert fleet["gateway"].exit_code() == 0
    assert fleet["gateway"].output().count(" done") == lines
