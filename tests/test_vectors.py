"""Nearest vectors, rankings and retrieval metrics, on random vectors."""

import resource

import faiss
import numpy as np
import pytest
from sklearn.metrics import ndcg_score
from sklearn.preprocessing import normalize

from pmtl_lightning.pipeline.shards import Features, write_shard
from pmtl_lightning.search import ranking, vectors
from pmtl_lightning.search.scoring import figures


def clustered(rows, seed=0):
    chance = np.random.default_rng(seed)
    centres = np.random.default_rng(0).normal(size=(60, 24))
    return normalize(centres[np.sort(chance.integers(60, size=rows))] + 0.6 * chance.normal(size=(rows, 24))).astype(
        "f4"
    )


def stored(folder, rows):
    np.save(folder / vectors.VECTORS_FILE, clustered(rows))
    return vectors.Vectors.finish(folder)


@pytest.mark.parametrize("span", [(0, 20_000), (3_000, 12_000), (19_990, 20_000), (5, 5)])
def test_a_large_gallery_finds_nearly_the_exact_hits_and_only_within_the_span(span, tmp_path, monkeypatch):
    monkeypatch.setattr(vectors, "EXACT_UP_TO", 1000)
    gallery, queries = stored(tmp_path, 20_000), clustered(100, seed=1)
    gallery.gpu = None
    assert gallery.lists.scan < 2000
    found, cosines = gallery.nearest(queries, 12, span), queries @ gallery.all.T
    expected = np.argsort(-cosines[:, slice(*span)])[:, :12] + span[0]
    assert found.rows.shape == expected.shape
    assert ((found.rows >= span[0]) & (found.rows < span[1])).all()
    np.testing.assert_allclose(found.scores, np.take_along_axis(cosines, found.rows, 1), atol=1e-5)
    assert (
        sum(len({*ours} & {*theirs}) for ours, theirs in zip(found.rows, expected, strict=True)) >= 0.95 * expected.size
    )


@pytest.mark.parametrize("seed", range(10))
def test_the_likeliest_paths_rank_as_scoring_every_row_would(seed, tmp_path):
    chance, gallery, query = np.random.default_rng(seed), stored(tmp_path, 300), clustered(1, seed)
    edges = np.sort(chance.choice(np.arange(1, 300), 20, replace=False)).tolist()
    chances = dict(zip(zip([0, *edges], [*edges, 300], strict=True), chance.dirichlet([0.2] * 21), strict=True))
    of_rows = np.concatenate([[max(own, ranking.PATH_FLOOR)] * (end - start) for (start, end), own in chances.items()])
    expected = np.argsort(-(gallery.all @ query[0] + ranking.PATH_WEIGHT * np.log(of_rows)))[:25]
    (hits,) = ranking.within(gallery, query, 25, [ranking.likeliest_paths(chances, (0, 300))])
    assert [row for row, _ in hits] == expected.tolist()


def test_the_bridge_weighs_by_inverse_distance_and_survives_a_zero_one():
    photos, distances = np.eye(2), np.array([0.5, 1])
    np.testing.assert_allclose(ranking.bridged(1 - distances**2 / 2, photos, weighted=True), np.array([2, 1]) / 5**0.5)
    np.testing.assert_allclose(ranking.bridged(1 - distances**2 / 2, photos, weighted=False), [0.5**0.5] * 2)
    np.testing.assert_allclose(ranking.bridged(np.array([1.0000001, 0.5]), photos, weighted=True), [1, 0], atol=0.002)


@pytest.mark.parametrize("seed", range(10))
def test_ndcg_agrees_with_scikit_learn(seed):
    relevant = np.random.default_rng(seed).random(30) < seed / 12
    recall, accuracy, ndcg = figures(relevant[:10].tolist(), relevant.sum(), 10)
    assert ndcg == pytest.approx(ndcg_score([relevant], [-np.arange(30)], k=10))
    assert (recall * relevant.sum(), accuracy) == (pytest.approx(relevant[:10].sum()), relevant[:10].any())


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "span"), [(10, (0, 5000)), (10, (700, 704)), (3000, (0, 5000))])
def test_a_gpu_finds_the_cpus_hits(k, span, tmp_path):
    gallery, queries = stored(tmp_path, 5000), clustered(64, seed=1)
    if not hasattr(faiss, "StandardGpuResources"):
        pytest.skip("needs FAISS's GPU build")
    assert vectors._gpu() is not None
    on_gpu, gallery.gpu = gallery.nearest(queries, k, span), None
    on_cpu = gallery.nearest(queries, k, span)
    np.testing.assert_allclose(on_gpu.scores, on_cpu.scores, atol=1e-4)
    assert (on_gpu.rows == on_cpu.rows).mean() > 0.99  # near ties may swap


def test_repeated_vectors_do_not_shorten_the_scan(tmp_path, monkeypatch):
    monkeypatch.setattr(vectors, "EXACT_UP_TO", 1000)
    monkeypatch.setattr(vectors, "SHORTEST_SCAN", 1)
    np.save(tmp_path / vectors.VECTORS_FILE, clustered(1500).repeat(12, 0))
    gallery, queries = vectors.Vectors.finish(tmp_path), clustered(200, seed=1)
    assert np.isclose(gallery.nearest(queries, 1).scores[:, 0], (queries @ gallery.all.T).max(1)).mean() > 0.95


def test_more_shards_than_a_process_may_have_open_files_are_read(tmp_path):
    limits, keys = resource.getrlimit(resource.RLIMIT_NOFILE), np.arange(1, 801, dtype=np.uint64)
    for pair in keys[::-1].reshape(-1, 2):
        write_shard(tmp_path, pair, pair[:, None].astype("f4"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (350, limits[1]))
    try:
        read = Features([tmp_path], np.append(keys, np.uint64(999)), 1).read(range(801))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert read[:, 0].tolist() == [*keys, 0]


def test_a_gallery_that_grows_a_little_at_a_time_is_clustered_again(tmp_path, monkeypatch):
    monkeypatch.setattr(vectors, "EXACT_UP_TO", 500)
    gallery, lists = None, []
    for rows in (900, 1400, 2500):
        (folder := tmp_path / str(rows)).mkdir()
        np.save(folder / vectors.VECTORS_FILE, clustered(rows))
        gallery = vectors.Vectors.finish(folder, gallery)
        lists.append(len(gallery.lists.centroids))
    assert lists == [120, 120, 200]
