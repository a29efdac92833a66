"""Files as people really save them."""

import http.server
import os
import shutil
import subprocess
import sys
import threading

import pytest

import sharktank_like as stl
from tests.helpers.common import TEXT, write_llama


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_texts_in_any_encoding(llama, encoding, tmp_path, command):
    source = shutil.copytree(llama, tmp_path / "mes modèles [1]")
    (source / "text.txt").write_text(f"\n{TEXT}\n\nЖизнь שלם\n" * 3, encoding="utf-8")

    def results():
        fingerprint = stl.quantize(source, "fp8-static", calibration=source / "text.txt").root_theta
        scale = fingerprint.tensor("blk.0.ffn_down.q_input").scale.item()
        prompt = ("--prompt-file", source / "prompt.txt", "--chat", "--max-new-tokens=4")
        return scale, command("generate", source, *prompt)[:2]

    (source / "prompt.txt").write_text("déjà\n\n你好", encoding="utf-8")
    expected = results()
    for path in source.iterdir():
        if path.suffix in (".json", ".txt", ".jinja"):
            mark = "\ufeff" * encoding.endswith("e")
            path.write_text(mark + path.read_text(encoding="utf-8"), encoding, newline="\r\n")
    assert results() == expected
    assert expected[1][0] == 0


def test_a_read_only_cache_folder_full_of_links(llama, tmp_path):
    cache = tmp_path / "models--a--b"
    blobs, snapshot = shutil.copytree(llama, cache / "blobs"), cache / "snapshots/0123"
    snapshot.mkdir(parents=True)
    for number, path in enumerate(list(blobs.iterdir())):
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
        path.rename(blobs / str(number)).chmod(0o444)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text("0123")
    before = {path: path.lstat().st_mtime_ns for path in cache.rglob("*")}
    expected = stl.quantize(llama).fingerprint()
    assert stl.quantize(snapshot).fingerprint() == stl.quantize(cache).fingerprint() == expected
    assert {path: path.lstat().st_mtime_ns for path in cache.rglob("*")} == before
    (snapshot / "model.safetensors").resolve().unlink()
    with pytest.raises(stl.InputError, match="was its download finished"):
        stl.load(snapshot)


@pytest.mark.parametrize("shard_size", ["1GB", "200KB"])
def test_what_stands_in_for_weights_is_named(shard_size, tmp_path):
    path = next(write_llama(tmp_path, shard_size=shard_size).glob("*.safetensors"))
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(stl.InputError, match="Git LFS pointer"):
        stl.load(tmp_path)
    path.rename(f"{path}.crdownload")
    with pytest.raises(stl.InputError, match="unfinished download"):
        stl.load(tmp_path)


class GatedHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(403)
        self.send_header("X-Error-Code", "GatedRepo")
        self.end_headers()

    do_GET = do_HEAD


@pytest.mark.parametrize(("offline", "message"), [("0", "gated model"), ("1", "the network")])
def test_a_gated_model_and_no_network_are_named(offline, message, tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), GatedHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        settings = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": offline}
        run = subprocess.run(
            [sys.executable, "-m", "sharktank_like", "inspect", "a/b"],
            env=os.environ | settings | {"NO_PROXY": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
        hub.shutdown()
    assert run.returncode == 2
    assert message in run.stderr
