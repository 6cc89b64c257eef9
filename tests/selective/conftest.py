import pytest

from tests.selective.tasks import TEXT_TASK, make_text_model, train_bert


@pytest.fixture(scope="session")
def text_model():
    """A fitted model that no test may modify."""
    return make_text_model().fit(*TEXT_TASK.calibration)


@pytest.fixture(scope="session")
def bert_directory(tmp_path_factory):
    train_bert(directory := tmp_path_factory.mktemp("bert"))
    return directory


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.rashomon"
