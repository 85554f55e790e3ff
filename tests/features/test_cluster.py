"""Spark's executors, with PyTorch on the CPU standing in for their GPUs."""

import operator
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pyspark import TaskContext

from tests.jobs import make_job
from vendimia import machine, storage
from vendimia.config.schema import Compute
from vendimia.data import spark
from vendimia.evaluation.metrics import Outcome
from vendimia.features import cluster
from vendimia.models.classifier import Classifier
from vendimia.tables import read_rows
from vendimia.training import job as training


@pytest.fixture
def on_cluster(trained, tmp_path, monkeypatch):
    """A job whose tasks run on threads here, so that they see the patches."""
    monkeypatch.setattr(spark.Site, "session", lambda self: None)
    monkeypatch.setattr(spark, "slots", lambda session: 1)
    monkeypatch.setattr(cluster, "VIEWS_PER_TASK", 8)
    monkeypatch.setattr(cluster, "TASKS_PER_SLOT", 2)

    def make(near="pictures", **settings):
        site = spark.Site(Compute(spark_master="spark://127.0.0.1:9"), trained, near)
        job = make_job(trained, tmp_path, architecture="resnet10t", pretrained=False, size=32, **settings)
        return replace(job, cluster=cluster.Cluster(site, operator.call))

    return make


def test_their_gpus_take_the_training_pictures_and_the_scores_are_the_cpu_predictors(on_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(spark, "executor_has_gpu", lambda: True)
    training.train(job := on_cluster(), str(tmp_path / "checkpoints"), tmp_path / "out")
    stored = job.features(job.untrained()).cached.cache.stored()
    assert stored == {each.hash + "-gpu" * (each.split == "train") for each in job.examples}
    tested = [each for each in read_rows(tmp_path / "out/outcomes.parquet", Outcome) if each.split == "test"]
    predicted = Classifier(tmp_path / "out/bundle").predict([job.pictures[each.hash] for each in tested])
    assert [each.confidence for each in predicted] == pytest.approx([each.confidence for each in tested], abs=1e-9)
    alone = replace(job, cluster=None).features(job.untrained())
    assert len(alone.cached.missing(job.views(range(1)))) == len(job.views(range(1), "train"))


def test_without_a_shared_disk_views_go_through_s3_which_keeps_no_picture(on_cluster, bucket, tmp_path):
    job = on_cluster(f"{bucket}/pictures", recipe="finetune", unfreeze=2, views=1)
    views, here = job.views(range(2)), replace(job, cluster=None, cache=tmp_path / "other")
    found, expected = (np.array(list(each.features(job.untrained()).of(views))) for each in (job, here))
    assert np.array_equal(found, expected)
    assert {entry.name.rpartition(".")[2] for entry in storage.walk(f"{bucket}/.vendimia")} == {"onnx", "safetensors"}


@pytest.mark.parametrize(
    ("visible", "allotted"),
    [(["GPU-a", "GPU-b"], "0 1 0"), (["GPU-a", "GPU-b"], "GPU-a GPU-b GPU-a"), (["3", "2"], "3 2 3")],
)
def test_a_reused_worker_takes_each_tasks_card(monkeypatch, visible, allotted):
    chosen = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(machine, "gpus", lambda: visible)
    monkeypatch.setattr(machine, "has_gpu", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    for address in allotted.split():
        task = SimpleNamespace(resources=lambda address=address: {"gpu": SimpleNamespace(addresses=[address])})
        monkeypatch.setattr(TaskContext, "get", lambda task=task: task)
        assert spark.executor_has_gpu()
    assert (chosen, os.environ.get("CUDA_VISIBLE_DEVICES")) == ([0, 1, 0], None)


def test_a_few_new_pictures_do_not_go_to_the_cluster(on_cluster, monkeypatch):
    monkeypatch.setattr(spark.Site, "session", lambda self: pytest.fail("Spark was started"))
    job = on_cluster()
    assert len(list(job.features(job.untrained()).of(job.views(range(1))[:7]))) == 7
