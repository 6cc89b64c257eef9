"""A Dask cluster returns the same views as a local job. The workers use the loopback interface."""

import pickle
import shutil

import numpy as np
import pytest
from distributed import Client, LocalCluster
from PIL import Image
from sklearn.base import clone

from rashomon_rep.encoders import (
    MultiViewEncoder,
    TorchEncoder,
    UnreadableInputError,
    cluster,
    get_encoder,
)
from tests.encoders.samples import TEXTS, Net, assert_same_views, to_tensor


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            processes=False,
            protocol="tcp",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        ) as local,
        Client(local, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def sent_rows(monkeypatch):
    """The rows of each message that reaches a worker."""
    messages, embed = [], cluster._ModelPlugin.embed_message

    def record_call(self, task):
        messages.append([item.row for item in task])
        return embed(self, task)

    monkeypatch.setattr(cluster._ModelPlugin, "embed_message", record_call)
    return messages


@pytest.fixture(scope="module")
def members(timm_directory, vit_directory):
    user_encoder = TorchEncoder(Net(), lambda image: to_tensor(image))
    return {
        "resnet": get_encoder(f"timm:{timm_directory}"),
        "vit": f"hf:{vit_directory}",
        "own": user_encoder,
    }


@pytest.mark.parametrize("batch_size", [None, 1])
def test_cluster_image_embeddings_match_local(
    client, members, images, paths, batch_size, sent_rows
):
    with Image.open(paths[1]) as opened:
        X = [*paths, *images[:3], np.asarray(images[4]), opened]
        actual = MultiViewEncoder(members, batch_size=batch_size, client=client).transform(X)
        assert_same_views(actual, MultiViewEncoder(members).transform(X))
    assert sorted(row for rows in sent_rows for row in rows) == list(range(len(X)))
    assert len(sent_rows) == (len(X) if batch_size else 4)
    assert members["own"].model.training


def test_texts_need_no_model_files_on_the_workers(client, bert_directory, tmp_path, sent_rows):
    directory = shutil.copytree(bert_directory, tmp_path / "model")
    encoder = MultiViewEncoder({"a": f"hf:{directory}", "b": f"sentence-transformers:{directory}"})
    expected = encoder.transform(TEXTS * 5)
    shutil.rmtree(directory)
    assert_same_views(encoder.set_params(client=client).transform(TEXTS * 5), expected)
    assert sum(map(len, sent_rows)) == 2 * len(expected)


def test_large_tasks_are_split_into_messages(client, members, images, sent_rows, monkeypatch):
    monkeypatch.setattr(cluster, "_MAX_MESSAGE_BYTES", 2.5 * np.asarray(images[0]).size)
    actual = MultiViewEncoder(members, batch_size=5, client=client).transform(images)
    assert sorted(sent_rows) == [[0, 1], [2, 3], [4], [5, 6], [7, 8], [9], [10]]
    assert_same_views(actual, MultiViewEncoder(members).transform(images))


def test_local_and_cluster_jobs_share_a_cache(client, members, paths, tmp_path, sent_rows):
    local = MultiViewEncoder(members, cache_dir=tmp_path / "cache")
    local.transform(paths[:8])
    for _ in range(2):
        actual = clone(local).set_params(client=client).transform(paths)
    assert sorted(row for rows in sent_rows for row in rows) == [8, 9, 10]
    assert_same_views(actual, MultiViewEncoder(members).transform(paths))


@pytest.mark.parametrize("failure", ["truncated", "missing"])
def test_read_error_names_the_file_and_unregisters_the_plugin(client, members, paths, failure):
    def list_plugins():
        return client.run(lambda dask_worker: sorted(dask_worker.plugins))

    initial_plugins = list_plugins()
    paths[7].write_bytes(paths[7].read_bytes()[:100])
    if failure == "missing":
        paths[7].unlink()
    with pytest.raises(UnreadableInputError, match=r"7\.png \(row 7\)") as error_info:
        MultiViewEncoder(members, client=client).transform(paths)
    assert_same_views(error_info.value.finished, MultiViewEncoder(members).transform(paths[:7]))
    assert list_plugins() == initial_plugins


def test_workers_may_leave_and_join_during_a_job(client, members, images):
    class Images:
        def __len__(self):
            return 6 * len(images)

        def __getitem__(self, row):
            if row == 30:
                workers = list(client.cluster.workers.values())
                for worker in workers:
                    client.sync(worker.close)
                client.cluster.scale(len(workers) + 2)
            return images[row % len(images)]

    actual = MultiViewEncoder(members, batch_size=2, client=client).transform(Images())
    assert_same_views(actual, MultiViewEncoder(members).transform(images * 6))


def test_worker_without_the_models_does_not_fail_a_finished_job(client, members, images):
    def remove_plugins(dask_worker):
        for name in [name for name in dask_worker.plugins if name.startswith("rashomon-rep")]:
            del dask_worker.plugins[name]

    close = cluster.ClusterWorkers.close
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            cluster.ClusterWorkers, "close", lambda self: (client.run(remove_plugins), close(self))
        )
        actual = MultiViewEncoder(members, client=client).transform(images)
    assert_same_views(actual, MultiViewEncoder(members).transform(images))


def test_clones_share_the_client_and_pickles_omit_it(client):
    encoder = MultiViewEncoder(["resnet18"], client=client)
    assert clone(encoder).client is client
    assert pickle.loads(pickle.dumps(encoder)).client is None
    assert encoder.client is client


def test_invalid_parameter_error_names_the_remedy(client, members, images):
    with pytest.raises(TypeError, match=r"got LocalCluster.*Client\(cluster\)"):
        MultiViewEncoder(members, client=client.cluster).transform(images)
    with pytest.raises(ValueError, match="cuda:99"):
        MultiViewEncoder(members, client=client, device="cuda:99").transform(images)
