"""The manual's page and the example, each as a program of its own."""

from tests.ray_cluster.isolation import ROOT
from tests.ray_cluster.support import run_driver
from tests.test_docs import program_of

FASHION_MNIST = "/usr/share/datasets/fashion-mnist"


def test_the_page(cluster, tmp_path):
    (tmp_path / "page.py").write_text(program_of(ROOT / "docs/guides/scale/ray.md"))
    run_driver(cluster, ["page.py"], tmp_path)
    assert (tmp_path / "readings.tw").is_dir()


def test_remote_preprocessing_of_fashion_mnist(cluster, tmp_path):
    arguments = [ROOT / "examples/scenic_remote.py", "fashion_mnist", FASHION_MNIST, tmp_path]
    printed = run_driver(cluster, arguments, tmp_path)
    assert "inputs: (4, 32, 28, 28, 1)" in printed
    assert "test rows: 10000; the cluster's batches equal the local ones" in printed
