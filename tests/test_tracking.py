"""W&B, with the real client."""

import json
import socket
import struct
import zlib

import pytest
from forks import run_forked
from helpers import QUICK, every_line_once, train
from servers import http_server
from wandb.proto.wandb_internal_pb2 import Record

from cafegan.runs.folder import RunFolder

BLOCK, HEADER = 32768, 7


def records(path):
    """A .wandb file is a LevelDB log of protobuf records."""
    data, position, pending = path.read_bytes(), HEADER, b""
    while position + HEADER <= len(data):
        if BLOCK - position % BLOCK < HEADER:
            position += BLOCK - position % BLOCK
            continue
        checksum, length, kind = struct.unpack_from("<IHB", data, position)
        piece = data[position + HEADER : position + HEADER + length]
        assert checksum == zlib.crc32(bytes([kind]) + piece)
        pending, position = pending + piece, position + HEADER + length
        if kind in (1, 4):  # A whole record, or its last piece.
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def start(run, shapes, *flags, **environment):
    call = "cafegan", "train", *QUICK, "--wandb.mode", "auto", "--data", shapes, "--run", run
    return run_forked(*call, *flags, **environment).stderr


def test_with_no_key_one_offline_run_spans_a_resume(tmp_path, shapes):
    run = tmp_path / "run"
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        with http_server(shapes) as data:
            private = f"{data.url}/?token=s3cret"
            assert "wandb sync" in start(run, private, "--steps", 2, WANDB_BASE_URL=url)
        looks = "--sample-every", 4, "--eval-every", 4, "--eval-samples", 2
        start(run, shapes, "--steps", 4, *looks, WANDB_BASE_URL=url)
        server.setblocking(False)
        try:
            server.accept()
            raise AssertionError("the client went to the network")
        except BlockingIOError:
            pass

    logged = [r for path in sorted(run.glob("wandb/offline-run-*/*.wandb")) for r in records(path)]
    assert [r.run.run_id for r in logged if r.HasField("run")] == [RunFolder(run).state()["id"]] * 2
    assert [r.run.resume for r in logged if r.HasField("run")] == [True] * 2
    files = [path for path in run.glob("wandb/**/*") if path.is_file()]
    assert not [path for path in files if b"s3cret" in path.read_bytes()]
    history = [values(r.history.item) for r in logged if r.HasField("history")]
    ours = RunFolder(run).log.rows()
    for key in ("loss/d", "samples_per_second", "time/step", "fid-galip"):
        found = [(row["global_step"], row[key]) for row in history if key in row]
        assert found == [(row["step"], row[key]) for row in ours if key in row] != []
    (captions,) = (row["samples.captions"] for row in history if "samples.captions" in row)
    assert all(caption.endswith("background") for caption in captions)
    config = values(item for r in logged if r.HasField("config") for item in r.config.update)
    assert config["batch_size"] == 4


@pytest.mark.slow
def test_with_a_key_and_no_server_training_goes_on_offline(tmp_path, shapes):
    said = start(tmp_path / "run", shapes, "--steps", 2, WANDB_API_KEY="0" * 40)
    assert "W&B is offline" in said
    assert list(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))


def test_a_fault_in_the_client_never_stops_training(tmp_path, shapes, monkeypatch, capsys):
    monkeypatch.setattr("wandb.Run.log", lambda *arguments: 1 / 0)
    train(tmp_path / "run", shapes, *QUICK, "--steps", 3, "--wandb.mode", "offline")
    assert capsys.readouterr().err.count("W&B failed") == 1
    assert every_line_once(tmp_path / "run", 3)
