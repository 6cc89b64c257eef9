import pytest

from rashomon_rep import load, save
from tests.persistence.samples import fit_samples, make_data


@pytest.fixture(scope="session")
def data():
    return make_data()


@pytest.fixture(scope="session")
def samples():
    return fit_samples()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "estimator.rashomon"


@pytest.fixture
def round_trip(path):
    def save_and_load(estimator, **options):
        save(estimator, path)
        return load(path, **options)

    return save_and_load
