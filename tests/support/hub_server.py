"""A mock Hugging Face hub on the loopback address, which can reject, stall or truncate its responses."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub

COMMIT_HASH = "c" * 40


def set_hub_endpoint(url, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    huggingface_hub.close_session()


class HubRequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_data(self, status, data=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(data), "X_Repo_Commit": COMMIT_HASH} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "GET":
            return
        is_incomplete = self.server.fault in ("stalled", "truncated") and ".safetensors" in self.path
        self.wfile.write(data[: len(data) * 3 // 4] if is_incomplete else data)
        if is_incomplete and self.server.fault == "stalled":
            self.server.stalled.set()
            self.server.closing.wait()

    def do_CONNECT(self):  # as a proxy, it rejects every request
        self.send_data(403)

    def do_GET(self):
        self.server.request_count += 1
        files = self.server.files
        name = self.path.partition("/resolve/")[2].partition("/")[2]
        if self.server.fault == "forbidden":
            self.send_data(403)
        elif "/tree/" in self.path:
            entries = [
                {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for path, data in files.items()
            ]
            self.send_data(200, json.dumps(entries).encode())
        elif self.path.startswith("/api/"):
            model_info = {"id": "a/b", "sha": COMMIT_HASH, "siblings": [{"rfilename": path} for path in files]}
            self.send_data(200, json.dumps(model_info).encode())
        elif name in files:
            self.send_data(200, files[name], ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"')
        else:
            self.send_data(404, X_Error_Code="EntryNotFound")

    do_HEAD = do_GET


class HubServer(ThreadingHTTPServer):
    """Serves the same `files` for every repository."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.fault = ""  # "forbidden"; or "stalled" or "truncated", after three quarters of a safetensors file
        self.request_count = 0
        self.stalled = threading.Event()
        self.closing = threading.Event()

    def serve_directory(self, directory):
        paths = [path for path in directory.rglob("*") if path.is_file()]
        self.files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}

    def get_environment(self, cache_directory):
        """Return the environment variables that point a subprocess at this server."""
        flags = {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
        return {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(cache_directory), **flags}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()
