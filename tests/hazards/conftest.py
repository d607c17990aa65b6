def pytest_addoption(parser):
    parser.addoption("--every-hazard", action="store_true", help="try every hazard in every op and form of a schedule")


def pytest_configure(config):
    config.addinivalue_line("markers", "every_hazard: is left out without --every-hazard")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("every_hazard"):
        items[:] = [item for item in items if not item.get_closest_marker("every_hazard")]
