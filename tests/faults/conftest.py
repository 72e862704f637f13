import pytest

from tests.support.fleet import Fleet


@pytest.fixture
def fleet(tiny_model):
    with Fleet(tiny_model) as started:
        yield started
        for name, service in started.services.items():  # pytest shows this if the test failed.
            print(f"--- {name}\n{service.output()[-3000:]}")
