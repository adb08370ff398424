"""The Ray engine on a real cluster of two nodes, and data on a real S3 server."""

import json

import pytest

from loadstone import Processor
from loadstone.chat.data import check, prepare
from tests.chat.data.ray_cluster import IsolatedCluster
from tests.chat.data.support import files_of, llava_row, write_dataset, write_rows
from tests.chat.data.test_audio_pipeline import from_spans_and_a_video, omni_folder, write_clips

ON_S3 = """
import json, os, sys
from pathlib import Path
from urllib.parse import quote
import numpy as np, pyarrow.fs, ray
from loadstone import ChatDataset, PreparedDataset, Processor
from loadstone.chat.data import check, prepare
from loadstone.errors import LoadstoneError
from loadstone.interop.ray import RayEngine

address, model, source, copy = sys.argv[1:]
s3 = pyarrow.fs.S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"], allow_bucket_creation=True)
s3.create_dir("bucket")
pyarrow.fs.copy_files(source, "bucket/in", destination_filesystem=s3)
query = "?region=us-east-1&endpoint_override=" + quote(os.environ["AWS_ENDPOINT_URL"], safe="")
ray.init(address=address)
processor, data = Processor.from_pretrained(model), "s3://bucket/in/train.jsonl" + query
report = check(data, processor, confine_media=True, engine=RayEngine())
options = {"skip_bad": True, "confine_media": True, "shard_rows": 4}
prepare(data, processor, "s3://bucket/out" + query, engine=RayEngine(), **options)
for dataset in (PreparedDataset("s3://bucket/out" + query, processor), ChatDataset(data, processor)):
    local = ChatDataset(f"{source}/train.jsonl", processor)[5]
    assert all(np.array_equal(value, local[key]) for key, value in dataset[5].items())
for file in s3.get_file_info(pyarrow.fs.FileSelector("bucket/out", recursive=True)):
    if file.is_file:
        path = Path(copy, file.path.removeprefix("bucket/out/"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(s3.open_input_file(file.path).read())

def node_of(batch):
    # The first task waits for the other node, so that one cannot do all the work alone.
    import time
    node = ray.get_runtime_context().get_node_id()
    Path(copy + "-" + node).touch()
    while len(list(Path(copy).parent.glob("copy-*"))) < 2:
        time.sleep(0.02)
    return node

def refuse(batch):
    raise LoadstoneError("our own words")

nodes = set(RayEngine()(node_of, range(4)))
assert not ray.data.DataContext.get_current().execution_options.preserve_order
try:
    list(RayEngine()(refuse, range(1)))
except LoadstoneError as error:
    print(json.dumps([[p.cause for p in report.problems], len(nodes), str(error), ray.is_initialized()]))
"""


@pytest.fixture(scope="module")
def cluster():
    cluster = IsolatedCluster()
    yield cluster
    cluster.close()


def append_rows(data, rows):
    data.write_text(data.read_text() + "".join(json.dumps(row) + "\n" for row in rows))


def test_check_equals_the_local_engine(cluster, model, processor, tmp_path):
    data = write_dataset(tmp_path, 70)
    append_rows(data, [llava_row("gone.png")])
    options = ["--decode", "--json", "--engine", "ray", "--address", cluster.address]
    result = cluster.python("-m", "loadstone", "check", data, "--model", model, *options)
    assert result["code"] == 1, result["stderr"]
    assert "warning:" not in result["stderr"]
    assert json.loads(result["stdout"]) == check(data, processor, decode=True, workers=1).summary()


def test_pairs_and_their_source_equal_the_local_engine(cluster, model, processor, tmp_path):
    rows = map(json.loads, write_dataset(tmp_path, 12).read_text().splitlines())
    data = write_rows(tmp_path / "pairs.jsonl", [row | {"rejected_response": "No."} for row in rows])
    options = ["--task", "preference", "--store", "source", "--shard-rows", 4, "-o", tmp_path / "ray"]
    engine = ["--engine", "ray", "--address", cluster.address]
    result = cluster.python("-m", "loadstone", "prepare", data, "--model", model, *options, *engine)
    assert result["code"] == 0, result["stderr"]
    prepare(data, processor, tmp_path / "local", task="preference", store="source", shard_rows=4, workers=1)
    assert files_of(tmp_path / "ray") == files_of(tmp_path / "local")


def test_audio_equals_the_local_engine(cluster, tmp_path):
    model, data = omni_folder(), from_spans_and_a_video(tmp_path, write_clips(tmp_path))[0]
    options = ["--shard-rows", 2, "-o", tmp_path / "ray", "--engine", "ray", "--address", cluster.address]
    result = cluster.python("-m", "loadstone", "prepare", data, "--model", model, *options)
    assert result["code"] == 0, result["stderr"]
    prepare(data, Processor.from_pretrained(model), tmp_path / "local", shard_rows=2, workers=1)
    assert files_of(tmp_path / "ray") == files_of(tmp_path / "local")


def test_prepare_equals_the_local_engine_when_a_worker_is_killed(cluster, model, processor, tmp_path):
    data, out = write_dataset(tmp_path, 400), tmp_path / "ray"
    append_rows(data, [llava_row("gone.png")])
    options = ["-o", out, "--skip-bad", "--shard-rows", 25, "--engine", "ray", "--address", cluster.address]
    result = cluster.python(
        "-m",
        "loadstone",
        "prepare",
        data,
        "--model",
        model,
        *options,
        kill_worker_at=out / "shards/000001.parquet",
    )
    assert (result["code"], result["killed"]) == (0, True), result["stderr"]
    prepare(data, processor, tmp_path / "local", skip_bad=True, shard_rows=25, workers=1)
    assert files_of(out) == files_of(tmp_path / "local")


def test_both_nodes_work_in_the_callers_session_with_data_on_s3(cluster, model, processor, tmp_path):
    data = write_dataset(tmp_path / "in", 8)
    prepare(data, processor, tmp_path / "local", shard_rows=4, workers=1)
    names = ["s3://bucket/in/images/0.png", "images\\0.png", "../out/x.png", "s3://other/x.png"]
    append_rows(data, [llava_row("gone.png"), *map(llava_row, names)])
    result = cluster.python("-c", ON_S3, cluster.address, model, data.parent, tmp_path / "copy")
    assert result["code"] == 0, result["stderr"]
    causes = ["missing file", "outside the media root", "outside the media root"]
    assert json.loads(result["stdout"].splitlines()[-1]) == [causes, 2, "our own words", True]
    remote, local = files_of(tmp_path / "copy"), files_of(tmp_path / "local")
    shards = [f"shards/00000{number}.parquet" for number in range(3)]
    assert sorted(remote) == ["lengths.npy", "manifest.json", "rejects.jsonl", *shards]
    assert [remote[name] for name in shards[:2]] == [local[name] for name in shards[:2]]


def test_without_an_address_it_starts_its_own_ray(cluster, data, model, processor):
    result = cluster.python("-m", "loadstone", "check", data, "--model", model, "--json", "--engine", "ray")
    assert result["code"] == 0, result["stderr"]
    assert json.loads(result["stdout"]) == check(data, processor).summary()
    assert "local IP" not in result["stderr"]  # Ray says so when it has looked for an outward address


@pytest.mark.parametrize(
    ("address", "words"), [("127.0.0.1:1", "no Ray cluster"), ("ray://127.0.0.1:1", "Ray Client")]
)
def test_an_address_that_cannot_work_is_refused(cluster, data, model, address, words):
    result = cluster.python(
        "-m", "loadstone", "check", data, "-m", model, "--engine", "ray", "--address", address
    )
    assert result["code"] == 2
    assert words in result["stderr"]
