def test_conformance(opdock_conform):
    """Runs once for each subject of the suite. Choose among them with `pytest -k`."""
    opdock_conform("example")
