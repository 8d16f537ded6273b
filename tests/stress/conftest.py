import pytest


@pytest.fixture(scope="session")
def full_size(pytestconfig):
    return pytestconfig.getoption("full_size")


@pytest.fixture
def report():
    """Prints a test's figures, which `pytest -rP` shows."""
    return lambda figures: print(", ".join(f"{name}: {value:,}" for name, value in sorted(figures.items())))
